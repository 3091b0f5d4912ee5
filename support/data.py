"""All the data of a run: its corpora, their tokenizer, and what a manifest says of them."""

from typing import NamedTuple

from checkpoint import Json, Manifest
from support.config import Config
from support.corpus import Corpus, CorpusFiles, named_paths, recorded_corpora
from support.errors import UsageError
from support.history import History, history_of
from support.text_files import refuse_other_formats
from support.token_files import Source, read_prepared
from support.tokenizer import BYTES, GPT2, UNKNOWN, Tokenizer


class Data(NamedTuple):
    corpora: list[Corpus]
    tokenizer: Tokenizer
    packed: bool  # whether a window has documents that are kept apart, as conversations are
    vocab_size: int  # --vocab-size, or else the tokenizer's
    # For the manifest: "data" has the fingerprints, which a resume must find unchanged; "splits"
    # has each corpus's `Split`; and "history" is the `History`, with this run's data in it.
    record: Json = {}


def open_data(
    cfg: Config,
    of_model: Tokenizer | None,
    old: Manifest | None = None,
    base: Manifest | None = None,
) -> Data:
    """Open and check the run's data. The order in which sources are given has no effect.

    `of_model` is the tokenizer of a model that has been trained before. `old` is the manifest of
    the checkpoint that the run goes on from, by a resume or a branch, and `base` is that of
    --init-from."""
    old = old or {}
    corpora, splits = _open_corpora(cfg, old)

    # The first source gives the tokenizer: chat data if there is any, as it brings its template.
    def precedence(corpus: Corpus) -> tuple[bool, bool]:
        first = corpus.sources[0]
        return not first.marks, not _is_known(first.tokenizer)  # False sorts before True

    sources = [source for corpus in sorted(corpora, key=precedence) for source in corpus.sources]
    tokenizer = choose_tokenizer(sources, of_model, cfg.vocab_size)
    needed = tokenizer.about.get("size", 0)
    if of_model and cfg.vocab_size:  # a given model may lack tokens that its data does not use
        needed = 0
    vocab_size = cfg.vocab_size or needed
    if vocab_size < max(1, needed):
        raise UsageError(f"for the tokens of {sources[0].path}, give --vocab-size {needed or 'N'}")

    earlier = history_of(old or base or {}, [path for path, _ in named_paths(cfg).values()])
    is_guessed = not of_model and sources[0].tokenizer is GPT2  # then no file can contradict it
    check_new_files(sources, UNKNOWN if is_guessed else tokenizer, earlier)
    fingerprints: dict[str, str] = {}
    for corpus in corpora:
        corpus.train.vocab_size = corpus.val.vocab_size = vocab_size
        if not corpus.train.windows or not corpus.val.windows:
            raise UsageError(
                f"a split of {corpus.sources[0].path} has "
                f"{min(corpus.train.length, corpus.val.length)} tokens: "
                "use more data, or a --seq-len below that"
            )
        if cfg.mask_documents:
            token = _end_of_text(corpus.sources[0], tokenizer)
            corpus.train.end_of_text = corpus.val.end_of_text = token
        fingerprints |= corpus.fingerprints

    history = earlier.after(corpora)
    if fingerprints != old.get("data"):  # a run that keeps its data goes on as it began
        _check_validation(corpora, earlier, history, bool(cfg.val_data))
    all_splits = dict(old.get("splits", {}))  # a later stage may return to a source
    for corpus in corpora:
        entry = {"length": corpus.train.length, "split": splits[corpus.name]}
        all_splits[corpus.train.fingerprint] = entry
    record = {"data": fingerprints, "splits": all_splits, "history": history._asdict()}
    packed = cfg.mask_documents or any(corpus.train.marks for corpus in corpora)
    return Data(corpora, tokenizer, packed, vocab_size, record)


def _open_corpora(cfg: Config, old: Manifest) -> tuple[list[Corpus], Json]:
    """The corpora in order of name, and their splits by name. One that the run of `old` has read
    keeps its split, and in a mixture also its name."""
    paths = named_paths(cfg)
    corpora = []
    splits: Json = {}
    for name, (path, share) in paths.items():
        files = CorpusFiles(cfg, path)
        as_before = files.open_as_before(old, name)
        corpus, split = as_before or files.open()
        if as_before and cfg.mix:
            name = _name_as_before(name, corpus, old, taken={*paths, *splits})
        corpora.append(corpus._replace(name=name, share=share))
        splits[name] = split._asdict()
    return sorted(corpora, key=lambda corpus: corpus.name), splits


def _name_as_before(name: str, corpus: Corpus, old: Manifest, taken: set[str]) -> str:
    """A source that has been renamed keeps its old name, unless another has taken that."""
    old_names = [
        old_name
        for old_name, (fingerprint, _) in recorded_corpora(old).items()
        if old_name and fingerprint == corpus.train.fingerprint
    ]
    free = [old_name for old_name in old_names if old_name not in taken]
    return free[0] if free and name not in old_names else name


def _check_validation(
    corpora: list[Corpus], earlier: History, history: History, has_val_data: bool
) -> None:
    """Refuse validation tokens that an ancestor has trained on, or that this run would."""
    for corpus in corpora:
        training_folders = {source.path.parent for source in corpus.train.sources}
        for source in corpus.val.sources:
            if earlier.untrained(source).length < source.length:
                raise UsageError(
                    f"the model has been trained on the validation tokens of {source.path}: "
                    "name other tokens with --val-data, or in a validation file beside the data"
                )
            # tools.prepare has kept the records of its splits apart, even if some are alike.
            folder = source.path.parent
            is_prepared = not has_val_data and folder in training_folders and read_prepared(folder)
            if history.untrained(source).length < source.length and not is_prepared:
                raise UsageError(
                    f"{source.path} would be both trained on and validated on: take it out of "
                    "one of the two splits; without validation files, the last 10% are held out"
                )


# --- What a token is -----------------------------------------------------------------------------


def _is_known(tokenizer: Tokenizer) -> bool:
    return tokenizer.about["kind"] != "unknown"


def choose_tokenizer(
    sources: list[Source], of_model: Tokenizer | None, vocab_size: int | None
) -> Tokenizer:
    """The run's tokenizer. The files, and the model if it has been trained, must agree on it."""

    def claim(source: Source) -> Tokenizer:
        """The tokenizer that a file is taken to have. GPT-2's is only a convention, which a model
        or --vocab-size may overrule."""
        if of_model:
            is_overruled = source.is_headerless
        else:
            is_overruled = vocab_size is not None and vocab_size < GPT2.about["size"]
        return UNKNOWN if source.tokenizer is GPT2 and is_overruled else source.tokenizer

    named = [source for source in sources if _is_known(claim(source))]
    known = of_model if of_model and _is_known(of_model) else None
    for source in named:
        other = known or named[0].tokenizer
        if source.tokenizer.conflicts_with(other):
            raise UsageError(
                f"{source.path} has another tokenizer ({source.tokenizer}) than the run "
                f"({other}): give that one to `python -m tools.prepare`"
            )
    first = sources[0]
    own = Tokenizer.load(claim(first).about, first.path.parent)
    return known.taught_by(own, chat=bool(first.marks)) if known else own


def check_new_files(sources: list[Source], tokenizer: Tokenizer, history: History) -> None:
    """Refuse a file that is not what it is taken for, unless the model has read it before."""
    for source in sources:
        if source.identity in history.trained:
            continue
        if source.tokenizer is BYTES:
            refuse_other_formats(source)
        elif _looks_foreign(source, tokenizer):
            raise UsageError(
                f"{source.path} names no tokenizer, and does not look like tokens of the run's "
                f"({tokenizer}): put its meta.pkl beside it, or use the text that it was made from"
            )


def _looks_foreign(source: Source, tokenizer: Tokenizer) -> bool:
    """Whether a file that names no tokenizer can hardly have the run's, judging by its first 2^16
    tokens. The usual case is nanoGPT's file of characters, copied without its meta.pkl."""
    is_only_a_convention = source.is_headerless and source.tokenizer is GPT2
    if _is_known(source.tokenizer) and not is_only_a_convention:
        return False
    sample = source.tokens(0, 1 << 16)
    match tokenizer.about["kind"]:
        case "bytes":  # text has no NUL, and token 0 of an alphabet is the newline
            return is_only_a_convention or 0 in sample
        case "characters":
            return is_only_a_convention
        case "huggingface":  # no text keeps to the first hundredth of a vocabulary
            return len(sample) > 1000 and 0 < sample.max() < tokenizer.about["size"] // 100
    return False


def _end_of_text(source: Source, tokenizer: Tokenizer) -> int | None:
    """The end-of-text token for --mask-documents: the data's own, or else that of the run's
    tokenizer. Chat data needs none."""
    token = source.tokenizer.end_of_text
    is_overruled = source.is_headerless and tokenizer.conflicts_with(source.tokenizer)
    if token is None or is_overruled:
        token = tokenizer.end_of_text
    if token is None and not source.marks:
        raise UsageError(f"--mask-documents needs end-of-text in {source.path}: see tools.prepare")
    return token
