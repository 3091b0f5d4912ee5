"""Whether model.py still computes the model that a checkpoint was trained as.

A checkpoint carries a probe: a few numbers from each miniature of its model. Only the behaviour of
the code decides them, so they outlast a refactoring, and are the same on any machine and in any
layout. Where a miniature could not run, the checkpoint's copy of model.py decides.

    {"inputs": [end_of_text, dropout, packed],
     "miniatures": [{"sizes": {...}, "length": 64, "gain": 1.0, "trains": true,
                     "numbers": {"logits": [...], "training": [...]} or null}, ...],
     "fields_in_use": [...], "source": the checksum of model.py}
"""

import ast
import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import checkpoint
import model
from checkpoint import Manifest
from model import ModelConfig
from support import miniatures, probe_format_4
from support.errors import UsageError
from support.manifests import fields_in_use, read_shape
from support.miniatures import Miniature
from support.outline import check_tensors, outline

SOURCE = Path(model.__file__).read_bytes()  # now, since it may be edited while the run goes on
# The two kinds of numbers in a probe. "training" summarizes the loss and the gradient.
PARTS = "logits", "training"
Numbers = dict[str, list[float]]  # by part


# --- Taking a probe ------------------------------------------------------------------------------


def probe(
    shape: ModelConfig,
    seq_len: int,
    dropout: float,
    packed: bool = False,
    end_of_text: int | None = None,
) -> Manifest:
    """The probe of model.py as it is now. It records the sizes of its miniatures, so a later change
    of how they are chosen does not touch it."""
    inputs = [end_of_text, dropout, packed]
    for budget in miniatures.BUDGETS:  # larger miniatures are tried only if a small one fails
        chosen = miniatures.miniatures_of(shape, seq_len, budget)
        results = [measure(miniature, *inputs) for miniature in chosen]
        if all(results):
            break
    return {
        "inputs": inputs,
        "miniatures": list(map(_entry, chosen, results)),
        "fields_in_use": fields_in_use(shape),
        "source": zlib.crc32(SOURCE),
    }


def _entry(miniature: Miniature, numbers: Numbers | None) -> Manifest:
    shape, length, gain, trains = miniature
    sizes = {name: getattr(shape, name) for name in miniatures.SIZES}
    return {"sizes": sizes, "length": length, "gain": gain, "trains": trains, "numbers": numbers}


@functools.lru_cache(maxsize=32)
def measure(
    miniature: Miniature, end_of_text: int | None, dropout: float, packed: bool
) -> Numbers | None:
    """A summary of all of a miniature's logits and, if it trains, its loss and its gradient."""

    def run() -> Numbers:
        net = miniatures.build(miniature, dropout)
        window = miniatures.window_for(net, end_of_text)
        logits = net.eval()(window[:, :-1]).flatten()
        logits = logits.clamp(-1000, 1000)  # or one that is masked would drown the others
        # A sum with random weights is one number that changes if any logit does.
        projection = logits.dot(miniatures.noise(len(logits))) / len(logits) ** 0.5
        projection /= miniature.gain**2  # large values round more
        numbers = {"logits": [projection.item(), logits.abs().mean().item()], "training": []}
        if miniature.trains:
            batch = miniatures.training_batch(net, window, packed)
            numbers["training"] = miniatures.loss_and_gradient(net, batch)
        return numbers

    return _attempt(run)


def _attempt(run: Callable[[], Numbers]) -> Numbers | None:
    """Call `run` with gradients enabled, and return its numbers. Return None if an edit of model.py
    makes it fail, or give numbers that are not finite."""
    try:
        with torch.inference_mode(False), torch.enable_grad():  # whatever the caller has set
            numbers = run()
    except Exception:
        return None
    return numbers if np.isfinite(numbers["logits"] + numbers["training"]).all() else None


# --- Comparing -----------------------------------------------------------------------------------


def _are_close(old: Numbers, new: Numbers | None, parts: Sequence[str]) -> bool:
    """Whether these parts have the same numbers. An edit that only rounds to float32 on the way
    stays within the tolerance."""
    if new is None:
        return False
    return all(np.allclose(old[part], new[part], rtol=2e-5, atol=2e-5) for part in parts)


def agree(first: Manifest, second: Manifest) -> bool:
    """Whether two probes that were taken with the same settings, as by two nodes, are of the same
    model."""
    if len(first["miniatures"]) != len(second["miniatures"]):
        return False
    for ours, theirs in zip(first["miniatures"], second["miniatures"], strict=True):
        if ours["numbers"] is None:  # it could not run, so the code itself has to be the same
            if first["source"] != second["source"]:
                return False
        elif not _are_close(ours["numbers"], theirs["numbers"], PARTS):
            return False
    return True


def is_same_model(path: Path, manifest: Manifest, parts: Sequence[str] = PARTS) -> bool:
    """Whether model.py computes what it did when the checkpoint was saved. A checkpoint of formats
    1 to 3 gives True, since it has neither a probe nor a copy of model.py."""
    old = manifest.get("probe")
    if old is None:
        return True
    shape = read_shape(manifest)
    if "miniatures" not in old:  # format 4
        if len(old["logits"]) == 1:  # which stands for miniatures that could not run
            return is_same_source(path, manifest)
        new = _attempt(lambda: probe_format_4.numbers(shape, *old["inputs"]))
        return _are_close(old, new, parts)

    for entry in old["miniatures"]:
        if entry["numbers"] is None:
            is_same = is_same_source(path, manifest)
        else:
            small = miniatures.resized(shape, **entry["sizes"])
            trains = entry["trains"] and "training" in parts
            miniature = Miniature(small, entry["length"], entry["gain"], trains)
            is_same = _are_close(entry["numbers"], measure(miniature, *old["inputs"]), parts)
        if not is_same:
            return False
    return True


def is_same_source(path: Path, manifest: Manifest) -> bool:
    """Whether model.py equals the checkpoint's copy of it, apart from formatting, comments and
    docstrings. A checkpoint without a copy gives True."""
    if "model.py" not in manifest["files"]:
        return True
    saved = checkpoint.read_bytes(path / "model.py")
    if zlib.crc32(saved) != manifest["files"]["model.py"]["crc32"]:
        raise checkpoint.Damaged(f"{path / 'model.py'} does not match its checksum")
    try:
        return saved == SOURCE or _syntax(saved) == _syntax(SOURCE)
    except SyntaxError:  # it was written for a newer Python
        return False


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, statement: ast.Expr) -> ast.Expr | None:
        return None if isinstance(statement.value, ast.Constant) else statement


def _syntax(source: bytes) -> str:
    """The code's syntax tree as text. Each version of Python writes it in its own way, so it is
    compared and never stored."""
    return ast.dump(_WithoutDocstrings().visit(ast.parse(source)))


def check_code(path: Path, manifest: Manifest, parts: Sequence[str] = PARTS) -> None:
    """Refuse a checkpoint that model.py, as it is now, would turn into another model."""
    # Check the tensors' names and shapes first, since --branch-from, which the message below
    # suggests, is no remedy for tensors that do not fit.
    check_tensors(path, manifest, outline(read_shape(manifest), manifest["config"]["seq_len"]))
    if not is_same_model(path, manifest, parts):
        raise UsageError(
            f"an edit may have changed the model that was saved with {path.resolve()}/model.py: "
            f"undo it (see parallel.py too), or use --branch-from {path} with a new --out-dir"
        )
