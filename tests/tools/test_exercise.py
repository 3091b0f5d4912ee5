"""tools.exercise. answers/ has a right answer to each exercise that differs from the book's."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, Job, Share, quick, tool, wait_until, words
from tools.exercise import _cutting, _grading
from tools.exercise._course import COURSE

ANSWERS = Path(__file__).with_name("answers")
GATHERED_LOGITS = """
def softmax_stats(logits, targets):
    is_target = torch.arange(logits.shape[-1]) == targets[..., None]
    pad = torch.nn.functional.pad
    room = (0, 200 - logits.shape[-1])
    return torch.stack([pad(logits, room, value=-1e9), pad(logits * is_target, room)])

def vocab_parallel_stats(stats, tp):
    logits, of_targets = all_gather(stats, tp, 3).chunk(tp.size, 2)[tp.rank]
    return torch.stack([logits.logsumexp(-1), of_targets.sum(-1)])
"""
SAVING_HANDLER = """
        while "job" not in frame.f_locals:
            frame = frame.f_back
        job, trainer = frame.f_locals["job"], frame.f_locals["trainer"]
        job.saver.save(trainer.state, *job.checkpoint_of(trainer))
"""
# An exercise, a part of its answer in answers/, what a student writes instead, and the message.
MISTAKES = [
    ("loss", "self.real).sum() * scale", "self.real).mean()", "no mean of its own"),
    (
        "loss",
        "self.ranks.sum(torch.tensor([scored, real]))",
        "self.ranks.size * torch.tensor([scored, real])",  # a mean of the ranks' means
        "The result of _count is wrong",
    ),
    ("loss", "if counts[row]:", "if True:", "Each sequence counts once"),
    (
        "collectives",
        "gather, scatter)",
        "gather, lambda dy, group, dim: dy.chunk(group.size, dim)[group.rank])",
        "(?s)all_gather along dim 0.*The gradient of x is wrong",
    ),
    (
        "collectives",
        "group.start_reduce_scatter(parts)",
        "group.start_all_reduce(parts)",
        "twice what a reduce-scatter does",
    ),
    (
        "feed_forward",
        "reduce_scatter(SwiGLU.forward(self, all_gather(x, self.tp, 1)), self.tp, 1)",
        "super().forward(all_gather(x, self.tp, 1)).chunk(self.tp.size, 1)[self.tp.rank]",
        "only its hidden units' term",
    ),
    (
        "feed_forward",
        "return reduce_scatter(SwiGLU.forward(self, all_gather(x, self.tp, 1)), self.tp, 1)",
        "gate, up, down = (all_gather(w, self.tp, 0) for w in (self.gate, self.up, self.down))\n"
        "        return self.activation(x @ gate.T, x @ up.T) @ down",
        "for a budget of",
    ),
    ("vocab_loss", "tp, 1)])\n", f"tp, 1)])\n{GATHERED_LOGITS}", "The logits stay where they are"),
    ("vocab_loss", "logits.logsumexp(-1)", "logits.exp().sum(-1).log()", "large numbers"),
    ("1f1b", "< pp - stage", "< n_micro", r"(?s)alive on stage 0: 2.*stage 0: F0 F1 B0---"),
    ("1f1b", "< pp - stage", "< 1", r"(?s)Idle ticks.*stage 0: F0 \.\. \.\. \.\. B0--- F1"),
    ("1f1b", "< pp - stage", "< 1 + stage", "stuck"),
    (
        "zero_bubble",
        "    result, n_micro,",
        "    delay = 0\n    result, n_micro,",
        "Idle ticks of a stage: 2, for a budget of 1",
    ),
    ("zero_bubble", "    result, n_micro,", "    delay = 99\n    result, n_micro,", "alive"),
    ("zero_bubble", "shard.postpone(weight_pass)", "weight_pass()", "in the B pass"),
    (
        "send_order",
        "    return program\n",
        "    sends = {waits_for(x.needed_by, len(stage_of)): x for x in program if x[0] == stage}\n"
        "    rest = [x for x in program if x[0] != stage]\n"
        "    return [y for x in rest for y in (x, sends.get(x)) if y]\n",
        "(?s)deadlock: rank 0 waits in send to rank 1.*rank 1 waits in send to rank 0",
    ),
    ("send_order", "stage in (source, target)", "stage == target", r"have F0 and then \[0>1 for"),
    ("experts", " * gates.flatten()[order, None]", "", "sum of gate x expert"),
    (
        "experts",
        "all_to_all(x[rows], ep, receive, send)",
        "all_to_all(x[rows], ep, receive, send) if sum(receive) else x[:0]",
        "still make every call",
    ),
    (
        "context",
        "range(first, seq_len, 2 * cp.size) for first in (cp.rank, 2 * cp.size - 1 - cp.rank)",
        "cp.span(seq_len)",
        r"their queries see \[3, 7\] keys",
    ),
    ("context", "mask, enable", "is_causal=True, enable", "It has to see the keys of positions"),
    ("mesh", "grid.transpose(1, 3)", "grid", r"dp groups should be \[\[0, 2\], \[1, 3\]\]"),
    ("mesh", "new_group(row) for", "rank in row and new_group(row) for", "make all groups"),
    ("gradient_sums", "if not self._backwards_left[bucket]:", "if True:", "the last micro-batch"),
    (
        "gradient_sums",
        "bucket.wait()",
        "bucket.wait(), bucket.my_grads.div_(bucket.copies.size)",
        "0.5 times what it should be",
    ),
    (
        "gradient_sums",
        "bucket.start_sum_over_copies()",
        "bucket.start_sum_over_copies(), bucket.wait()",
        "no sum under way: 5",
    ),
    (
        "gradient_sums",
        "self._pending.append(",
        "self.copies.rank or self._pending.append(",
        r"(?s)deadlock: rank 0 waits in all_reduce.*gradient_sums\.py:\d+.*rank 1 waits",
    ),
    ("zero1", "x / bucket.copies.size", "x", "(?s)The gradient's norm is wrong.*in one term"),
    (
        "zero1",
        "limit):\n",
        "limit):\n        norm = sum(self.squared_norm()).sqrt()\n",
        "(?s)of 3.*scales by",
    ),
    ("zero1", "shard.start + max", "max", "should cover it once"),
    ("zero3", "        self.weights.untyped_storage().resize_(0)\n", "", "peak memory"),
    ("zero3", " + self._buckets_of[following]:", ":", "Gathers during which no layer runs"),
    ("zero3", "bucket.wait()", "pass", "on their way"),
    ("collectives", "start_all_gather(parts).wait()", "start_all_gather(parts)", "not waited for"),
    ("collectives", "[x] * group.size)", "[x] * group.size).float()", "is float32"),
    ("emergency", "if self.saved_step == state.step:", "if False:", "a second time"),
    ("emergency", "if self.reason is None:", "if True:", "the first reason"),
    ("commit", "attachments or {}", "attachments", "is None"),
    ("commit", "    fsync(draft)\n", "    fsync(draft.parent)\n", "(?s)replace.*is missing"),
    ("commit", "    fsync(final.parent)\n", "    fsync(final)\n", "although the function has"),
    ("commit", "        os.fsync(file)\n", "", "not a valid manifest"),
    (
        "resharding",
        "stored[max(first - start, 0) :]",
        "stored",
        r"(?s)wants \[1, 3\).*box is wrong",
    ),
    ("resharding", "if missing:", "if False:", "made-up numbers"),
    ("resharding", 'np.memmap(path / file, mode="c")', 'np.fromfile(path / file, "u1")', "budget"),
    ("emergency", '\n        self.declare("SIGTERM")\n', SAVING_HANDLER, "The handler saves"),
    ("emergency", "self.sum(torch.tensor([int(answer)]))", "answer", "stops alone"),
    ("emergency", "(error := self.wait()) is not None", "(error := None)", "returned before"),
]


def grade(tmp_path, name, text):
    (path := tmp_path / f"{name}.py").write_text(text)
    return _grading.grade(COURSE[name], path)


@pytest.mark.parametrize("name", COURSE)
def test_the_blank_fails_and_the_books_answer_and_another_pass(tmp_path, name):
    passed, report = grade(tmp_path, name, _cutting.write_out(COURSE[name], solved=False))
    assert not passed and "is not written yet" in report
    for text in _cutting.write_out(COURSE[name], solved=True), (ANSWERS / f"{name}.py").read_text():
        passed, report = grade(tmp_path, name, text)
        assert passed, report


@pytest.mark.parametrize(("name", "old", "new", "told"), MISTAKES, ids=lambda x: x[:20].strip())
def test_a_plausible_mistake_fails_with_its_own_message(tmp_path, name, old, new, told):
    right = (ANSWERS / f"{name}.py").read_text()
    assert right.count(old) == 1
    passed, report = grade(tmp_path, name, right.replace(old, new))
    assert not passed and re.search(told, report) and len(report.splitlines()) <= 12, report


@quick
def test_each_exercise_is_short_and_has_two_mistakes_and_a_row_in_the_docs():
    docs = (ROOT / "docs/exercises.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)` \|", docs) == list(COURSE)
    for name, exercise in COURSE.items():
        cuts = [_cutting._cut(x, solved=True) for x in exercise.functions + exercise.helpers]
        code = re.sub(r'(?s)""".*?"""', "", "\n".join(cuts))
        assert 10 <= len(re.findall(r"(?m)^\s*[^\s#]", code)) <= 25, name
        assert [mistake[0] for mistake in MISTAKES].count(name) >= 2


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("return x +", r"(?s)line 3\n.*return x \+.*SyntaxError"),
        ("return x.shape[7]", r"(?s)line 3, in all_gather:\n +return x.shape\[7\].*IndexError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", "rank 0 crashed"),
        ("return THE_BOOKS(x, group, dim)", "write it yourself"),
        ("while True: pass", r"(?s)line 3.*does every loop end"),
        ("import time; time.sleep(999)", r"rank 0 waits at collectives\.py:3"),
    ],
)
def test_whatever_an_answer_does_the_check_ends_and_says_where(tmp_path, monkeypatch, body, told):
    monkeypatch.setattr(_grading, "_MOST_CPU", 1)
    text = "from parallel import all_gather as THE_BOOKS\ndef all_gather(x, group, dim):\n"
    passed, report = grade(tmp_path, "collectives", f"{text}    {body}\nreduce_scatter = 0\n")
    assert not passed and re.search(told, report), report


def test_a_student_starts_and_checks_and_a_teacher_grades(tmp_path):
    folder, grades = ["--dir", tmp_path / "my work"], tmp_path / "grades.json"
    changes = subprocess.check_output(["find", ROOT, "-name", "*.py", "-newer", __file__])
    answer = tmp_path / "my work/1f1b.py"
    assert tool("exercise", "check 1f1b", folder).wait().code == 1
    tool("exercise", "start 1f1b", folder).succeeds()
    tool("exercise", "start commit", folder).succeeds()
    assert tool("exercise", "check 1f1b", folder).wait().code == 1
    assert tool("exercise", "hint 1f1b").succeeds().output.strip() not in answer.read_text()
    solution = tool("exercise", "solution 1f1b").succeeds().output
    answer.write_text(solution, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    assert tool("exercise", "start 1f1b", folder).wait().code == 2
    tool("exercise", "check 1f1b", folder).succeeds()
    tool("exercise", folder, ["--json", grades]).succeeds()
    found = {grade["name"]: grade["passed"] for grade in json.loads(grades.read_text())}
    assert found == {name: name == "1f1b" for name in COURSE}
    assert changes == subprocess.check_output(["find", ROOT, "-name", "*.py", "-newer", __file__])
    assert "1f1b" in tool("exercise", "check nothing").fails().output


def test_no_rank_outlives_a_checker_that_is_killed(tmp_path):
    note = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))"
    (tmp_path / "commit.py").write_text(f"import os\n{note}\nwhile True: pass\n")
    job = Share(0, words("check commit --dir", [tmp_path]), entry="tools.exercise")
    pid = wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    Job.kill(job)
    state = ["ps", "-o", "stat=", "-p", pid]
    wait_until(lambda: subprocess.run(state, capture_output=True).stdout[:1] in (b"", b"Z"))
