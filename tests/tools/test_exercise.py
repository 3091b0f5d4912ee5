"""tools.exercise. answers/ has a right answer to each exercise that differs from the book's."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ENV, ROOT, Job, Share, quick, soak, tool, wait_until, words
from tools._common import launcher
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
        while "saver" not in frame.f_locals:
            frame = frame.f_back
        frame.f_locals["saver"].save(None, [], {})
"""
WHOLE_SEQUENCE = """everyones = torch.cat([*map(positions, range(cp.size))]).argsort()
    padded = q.new_zeros(*q.shape[:2], k.shape[2], q.shape[3]).index_copy(2, positions(cp.rank), q)
    return attend(padded, k[:, :, everyones], v[:, :, everyones])[:, :, positions(cp.rank)]
"""
ONE_AT_A_TIME = """
    if len(stage_of) == len(schedule) and ticks.keys() >= {("B", 0, 0)}:
        order = list(ticks)  # depth first: an action comes as soon as it can, whatever else waits
        ticks = {}
        queues = [list(actions) for actions in schedule]
        at = 0
        while any(queues):
            queue = queues[at % len(queues)]
            needed = waits_for(queue[0], len(stage_of)) if queue else 0
            if needed is None or needed in ticks:
                ticks[queue.pop(0)] = range(len(ticks), len(order))
            else:
                at += 1
    for action in sorted("""
READY_MADE = """
def all_gather(x, group, dim):
    from torch.distributed.nn import functional
    return torch.cat(functional.all_gather(x, group=group.handle), dim)

def reduce_scatter(x, group, dim):"""
EVERY_EXPERT_ON_EVERY_ROW = """    arrived = all_to_all(x[rows], ep, receive, send)
    [expert(arrived) for expert in experts]
    results = run(experts, arrived, arriving.tolist())
"""
# An exercise, a part of its answer in answers/, what a student writes instead, and the message.
MISTAKES = [
    ("data_parallel", "rank=rank, world_size=world", "rank=0, world_size=1", "as rank 0 of 1"),
    ("data_parallel", "{os.environ['MASTER_PORT']}", "1", "not at the given MASTER_PORT"),
    (
        "data_parallel",
        "        self.ready.clear()\n",
        "        self.ready.clear()\n"
        "        self.buckets[0][0].register_post_accumulate_grad_hook(self.hook)\n"
        "        self.buckets[0][-1].register_post_accumulate_grad_hook(self.hook)\n",
        "registered twice",
    ),
    (
        "data_parallel",
        "            if param.requires_grad:\n",
        "            param.grad = None if param.requires_grad else param * 0\n"
        "            if param.requires_grad:\n",
        "frozen parameter has got",
    ),
    ("data_parallel", ", *model.buffers()]", "]", "(?s)scale is wrong.*every buffer"),
    ("data_parallel", "dist.all_reduce(count)", "count *= dist.get_world_size()", "ranks' means"),
    ("data_parallel", "self.ready.clear()", "self.buckets = []", "left over from the step before"),
    ("data_parallel", "handle.wait()", "pass", r"not waited for: all_reduce.*parallel\.py:\d+"),
    ("data_parallel", "size + param.nbytes > bucket_bytes", "True", "calls in a step: 25"),
    ("data_parallel", "size + param.nbytes > bucket_bytes", "False", "nothing travels: 12"),
    (
        "data_parallel",
        "flat, bucket))\n",
        "flat, bucket))\n                self.sums[-1][0].wait()\n",
        "nothing travels: 12",
    ),
    (
        "data_parallel",
        "            handle.wait()\n",
        "            flat, _ = __import__('time').sleep(0.01) or flat.clone(), handle.wait()\n",
        "read sooner",  # although the sum has long arrived
    ),
    (
        "pipeline",
        "            for handle in dist.batch_isend_irecv(both):\n",
        "            handles, received = dist.batch_isend_irecv(both), received.clone()\n"
        "            for handle in handles:\n",
        "read sooner",
    ),
    ("pipeline", "saved.pop(micro)", "saved[micro]", "alive on a stage: 9"),
    ("pipeline", "saved.pop(micro)", "saved.pop(min(saved))", "It ran F0 F1 F2 B0 B1 B2"),
    ("pipeline", "result = x.grad", "result = received", "(?s)gradient of.*got for its x"),
    (
        "pipeline",
        "dist.batch_isend_irecv(both)",
        "[dist.isend(*unsent), dist.irecv(received, source)]",  # which gloo forgives
        "(?s)deadlock: rank 0 waits in send to rank 1.*rank 1 waits in send to rank 0",
    ),
    ("pipeline", "if stage == 0 else received", "if stage <= 1 else received", "call input_of"),
    ("loss", "(values * self.real)", "(values if scored else values * self.real)", "reported part"),
    (
        "loss",
        "self.ranks.size // self.mesh.dp.size",
        "self.mesh.pp.size",
        "(?s)--tp 2.*counts once",
    ),
    (
        "collectives",
        "\ndef reduce_scatter(x, group, dim):",
        READY_MADE,
        "functional.all_gather is taken out",
    ),
    (
        "collectives",
        "group.start_all_gather(parts).wait()",
        "torch.distributed.all_gather(list(parts), x.contiguous())",
        "not made in the group",
    ),
    ("feed_forward", "return x @ weight", "return x @ weight * 2", r"row_linear.* is wrong"),
    ("vocab_loss", "parts[:, 1].sum(0)", "parts[:, 1].amax(0)", "three parts"),
    ("send_order", "\n    for action in sorted(", ONE_AT_A_TIME, "idle ticks of a stage"),
    (
        "send_order",
        "if source != target and",
        "if action.chunk < len(schedule) and source != target and",
        r"(?s)\[0>1 for F0/1\].*F0/2 is the F of micro-batch 0 through chunk 2",
    ),
    (
        "send_order",
        "    return program",
        "    return __import__('parallel')._program(schedule, stage, train)",
        "taken out",
    ),
    (
        "context",
        "    return [range(",
        "    __import__('parallel').zigzag(seq_len, cp)\n    return [range(",
        "taken out",
    ),
    (
        "context",
        "return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)\n",
        WHOLE_SEQUENCE,
        "pairs that a rank computes: 16, for a budget of 8",
    ),
    ("experts", "index_add(0, rows,", "index_add(0, rows.sort().values,", "tokens' order"),
    ("experts", "index_add(0, rows,", "index_copy(0, rows,", "sum of the results of all its"),
    ("experts", "flatten()[order, None]", "flatten()[:, None]", "gate of another choice"),
    ("experts", "order // chosen.shape[1]", "order % len(x)", "Expert . should run on the tokens"),
    ("experts", "arriving.tolist())", "leaving.tolist())", "Count what arrived"),
    (
        "experts",
        "results, ep, send, receive",
        "results, ep, receive, send",
        "the two change places",
    ),
    ("experts", "gates.flatten()", "gates.detach().flatten()", "(?s)of the gates.*detached"),
    (
        "experts",
        "    results = run(experts, all_to_all(x[rows], ep, receive, send), arriving.tolist())\n",
        EVERY_EXPERT_ON_EVERY_ROW,
        "runs only on the tokens that chose it",
    ),
    ("mesh", '"tp": grid,', '"tp": grid.flatten(0, 1),', "The tp grid"),
    (
        "mesh",
        "    if grid.shape[-1] == 1:\n",
        "    if grid.shape[-1] == 1 and [new_group([0])]:\n",
        "needs none",
    ),
    (
        "gradient_sums",
        "self._buckets_of[layer]:",
        "self._buckets_of[layer][:1]:",
        "The gradient of",
    ),
    ("zero1", "self.my_grads.dot(self.my_grads)", "self.grads.square().sum()", "are mine"),
    (
        "zero3",
        "self._pending.append(self.sharers.start_all_gather(self.weights))",
        "self.sharers.start_all_gather(self.weights)",
        r"(?s)would crash.*zero3\.py:\d+, Bucket.start_gather",
    ),
    ("zero3", "resize_(self.weights.nbytes)", "resize_(self.weights.numel())", "It counts bytes"),
    ("zero3", "if self.is_gathered:", "if False:", "still arriving"),
    ("zero3", "if following is not layer or not self._upcoming:", "if False:", "memory at once"),
    ("commit", "= FORMAT\n", "= 1\n", "format is not FORMAT"),
    ("commit", "    fsync(draft)\n", "    [fsync(draft) for _ in range(4)]\n", "syncs: 9"),
    (
        "emergency",
        "        self.wait()\n",
        "        if error := self.wait():\n            raise error\n",
        "lost the checkpoint",
    ),
    ("emergency", "raise error", "print(error)", "(?s)disk is full.*without the checkpoint"),
    ("emergency", "math.inf", "0", "deadline"),
    ("emergency", "[bool(self.sum(", "[int(self.sum(", "list of bools"),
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
    ("1f1b", "< pp - stage", "< n_micro", r"(?s)alive on a stage: 2.*stage 0: F0 F1 B0---"),
    ("1f1b", "< pp - stage", "< 1", r"(?s)idle ticks.*stage 0: F0 \.\. \.\. \.\. B0--- F1"),
    ("1f1b", "< pp - stage", "< 1 + stage", "stuck"),
    (
        "zero_bubble",
        "    result, n_micro,",
        "    delay = 0\n    result, n_micro,",
        "idle ticks of a stage: 2, for a budget of 1",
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
    ("experts", " * gates.flatten()[order, None]", "", "multiplied by its gate"),
    (
        "experts",
        "all_to_all(x[rows], ep, receive, send)",
        "all_to_all(x[rows], ep, receive, send) if sum(receive) else x[:0]",
        "still make every call|no rank may skip one",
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
    ("zero3", "        self.weights.untyped_storage().resize_(0)\n", "", "still has memory"),
    ("zero3", " + self._buckets_of[following]:", ":", "gathers during which no layer runs"),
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
    (
        "emergency",
        "(error := self.wait()) is not None",
        "(error := None)",
        "without the checkpoint",
    ),
]


def grade(tmp_path, name, text, **how):
    COURSE[name].file_in(tmp_path).write_text(text)
    return _grading.grade(COURSE[name], tmp_path, **how)


def changed(name, old, new):
    right = (ANSWERS / f"{name}.py").read_text()
    assert right.count(old) == 1
    return right.replace(old, new)


@pytest.mark.parametrize("name", COURSE)
def test_the_blank_fails_and_the_books_answer_and_another_pass(tmp_path, name):
    result = grade(tmp_path, name, _cutting.write_out(COURSE[name], solved=False))
    assert not result.passed and "is not written yet" in result.report
    for text in _cutting.write_out(COURSE[name], solved=True), (ANSWERS / f"{name}.py").read_text():
        result = grade(tmp_path, name, text)
        assert result.passed, result.report


@pytest.mark.parametrize(("name", "old", "new", "told"), MISTAKES, ids=lambda x: x[:20].strip())
def test_a_plausible_mistake_fails_with_its_own_message(tmp_path, name, old, new, told):
    result = grade(tmp_path, name, changed(name, old, new))
    assert not result.passed and re.search(told, result.report), result.report
    assert len(result.report.splitlines()) <= 12, result.report


def test_a_method_of_the_students_own_may_have_any_name(tmp_path):
    text = changed("emergency", "self.handle)\n\n    def handle(", "self)\n\n    def __call__(")
    result = grade(tmp_path, "emergency", text)
    assert result.passed, result.report


def test_a_file_that_version_2_0_started_still_imports(tmp_path):
    text = "from support.data import Sequences\n" + (ANSWERS / "loss.py").read_text()
    result = grade(tmp_path, "loss", text.replace("scale, weight", "scale, 7"))
    assert result.cases_passed == 4 and "Expected one report" in result.report


def test_an_answer_may_call_its_other_function_by_the_books_name(tmp_path):
    text = changed("context", "piece in zigzag(", "piece in parallel.zigzag(")
    result = grade(tmp_path, "context", f"import parallel\n{text}")
    assert result.passed, result.report


@pytest.mark.parametrize("name", ["commit", pytest.param("emergency", marks=soak)])
@pytest.mark.parametrize("call", ["fsync", pytest.param("rename", marks=soak)])
def test_a_slow_disk_fails_no_right_answer(tmp_path, monkeypatch, name, call):
    real = getattr(os, call)

    def slowly(*args):
        time.sleep(4)
        real(*args)

    monkeypatch.setattr(os, call, slowly)
    result = grade(tmp_path, name, _cutting.write_out(COURSE[name], solved=True))
    assert result.passed, result.report


def test_a_rank_that_crashes_while_the_others_wait_is_no_deadlock(tmp_path):
    crash = "group.rank == 1 and __import__('os').kill(__import__('os').getpid(), 9)"
    gather = "group.start_all_gather("
    result = grade(
        tmp_path, "collectives", changed("collectives", gather, f"{crash}\n    {gather}")
    )
    assert result.report.startswith("Rank 1 of 3 crashed.") and "deadlock" not in result.report
    assert f"collectives.py, line 6:\n    {crash}" in result.report


def test_traffic_that_cannot_be_counted_meets_no_budget(tmp_path):
    unseen = (
        "parts[torch.arange(group.size) != group.rank] = 0\n    group.handle.allreduce([parts])"
    )
    text = changed("collectives", "group.start_all_gather(parts)", unseen)
    text = text.replace("group.start_reduce_scatter(parts)", "group.handle.allreduce([parts])")
    assert "cannot count the bytes" in grade(tmp_path, "collectives", text).report


def test_every_case_is_tried_for_marks_and_a_figure_over_its_budget_is_kept(tmp_path):
    gpipe = changed("1f1b", "< pp - stage", "< n_micro")
    assert grade(tmp_path, "1f1b", gpipe).cases_passed == 0
    marks = grade(tmp_path, "1f1b", gpipe, every_case=True).as_json()
    assert (marks["passed"], marks["cases_passed"], marks["cases"]) == (False, 2, 3)
    assert marks["figures"] == [
        {"name": "micro-batches alive on a stage", "value": 2, "budget": 1},
        {"name": "idle ticks of a stage", "value": 12, "budget": 12},
    ]


@quick
def test_each_exercise_is_short_and_has_a_question_and_two_mistakes_and_a_row_in_the_docs():
    docs = (ROOT / "docs/exercises.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)` \| \d", docs) == list(COURSE)
    for name, exercise in COURSE.items():
        cuts = [_cutting.cut(x, solved=True) for x in exercise.functions + exercise.helpers]
        code = re.sub(r'(?s)""".*?"""', "", "\n".join(cuts))
        assert 10 <= len(re.findall(r"(?m)^\s*[^\s#]", code)) <= 45, name
        assert [mistake[0] for mistake in MISTAKES].count(name) >= 2
        assert "?" in exercise.question and exercise.task.endswith(exercise.question)


@soak
@pytest.mark.parametrize("name", COURSE)
def test_the_command_of_each_question_runs(tmp_path, name):
    python, *arguments = shlex.split(COURSE[name].question.splitlines()[-1])
    assert python == "python"
    arguments = [ROOT / word if word == "train.py" else word for word in arguments]
    subprocess.run([sys.executable, *arguments], env=ENV, cwd=tmp_path, check=True, timeout=240)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("return x +", r"(?s)line 3\n.*return x \+.*SyntaxError"),
        ("return x.shape[7]", r"(?s)line 3, in all_gather:\n +return x.shape\[7\].*IndexError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", r"(?s)Rank 0 of 1 crashed.*line 3"),
        ("return THE_BOOKS(x, group, dim)", "write it yourself"),
        ("while True: pass", r"(?s)line 3.*does every loop end"),
        ("import time; time.sleep(999)", r"rank 0 waits at collectives\.py:3"),
    ],
)
def test_whatever_an_answer_does_the_check_ends_and_says_where(tmp_path, monkeypatch, body, told):
    monkeypatch.setattr(_grading, "_MOST_CPU", 1)
    monkeypatch.setattr(launcher, "PATIENCE_ELSEWHERE", 2)
    text = "from parallel import all_gather as THE_BOOKS\ndef all_gather(x, group, dim):\n"
    result = grade(tmp_path, "collectives", f"{text}    {body}\nreduce_scatter = 0\n")
    assert not result.passed and re.search(told, result.report), result.report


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
    found = {grade["name"]: grade["cases_passed"] for grade in json.loads(grades.read_text())}
    assert found == dict.fromkeys(COURSE, 0) | {"1f1b": len(COURSE["1f1b"].cases)}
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
