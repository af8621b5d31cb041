import random
from itertools import count

import pytest
import torch

from specstep import DraftBudget, LlmRequest, ModelDrafter, NGramDrafter, PyExecutor, SamplingParams
from specstep.drafter.pass_cost import PassCost
from specstep.models.engine import Sparsity
from support.engines import FunctionDrafter, TableEngine, counting_table, make_sampler, run

VOCAB = 640


def draft_table(accuracy):
    """A counting draft that is wrong after a fixed share of tokens."""
    is_right = torch.rand(VOCAB, 1, generator=torch.Generator().manual_seed(0)) < accuracy
    return counting_table(VOCAB).where(is_right, counting_table(VOCAB, 7))


def flat_to_eight(rows):
    return max(1, rows / 8)


def cheap(rows):
    return 0.05 * flat_to_eight(rows)


class Rig:
    """An executor under `auto` whose passes advance a fake clock."""

    def __init__(
        self,
        table,
        verify=flat_to_eight,
        draft=cheap,
        *,
        copies=False,
        model=None,
        has_spare_rows=False,
        runs_side_drafts=False,
        device="cpu",
        tree_size=None,
        target_abilities=(),
        **draft_abilities,
    ):
        self.now, self.verify, sampler = 0.0, verify, make_sampler()
        target = TableEngine(
            counting_table(VOCAB),
            on_pass=lambda rows: self.spend(verify(rows)),
            runs_side_drafts=runs_side_drafts,
            device=device,
        )
        vars(target).update(target_abilities)
        self.draft = TableEngine(
            table, on_pass=lambda rows: self.spend(draft(rows)), has_spare_rows=has_spare_rows
        )
        vars(self.draft).update(draft_abilities)
        model = model or ModelDrafter(self.draft, sampler, 16)
        drafter = NGramDrafter(16 * copies, beside=model)
        budget = DraftBudget(
            target, drafter, sampler, clock=lambda: self.now, max_total_draft_tokens=tree_size
        )
        budget.draft_cost = PassCost(0.01, free_rows=10)
        self.executor = PyExecutor(target, sampler, drafter, budget=budget)

    def spend(self, seconds):
        self.now += seconds

    def speed_up(self, tokens, batch=1, **options):
        start, params = self.now, SamplingParams(max_tokens=tokens, **options)
        self.requests = [LlmRequest(i, [i], params) for i in range(batch)]
        outputs = run(self.executor, self.requests)
        assert outputs == [[(i + 1 + t) % VOCAB for t in range(tokens)] for i in range(batch)]
        return tokens * self.verify(batch) / (self.now - start)


def test_a_slow_draft_that_is_never_right_is_dropped():
    assert Rig(draft_table(0), draft=lambda rows: 0.5).speed_up(600) > 0.97


def test_a_cheap_draft_that_is_never_right_costs_little_even_on_short_requests():
    rig = Rig(draft_table(0))
    assert min(rig.speed_up(128) for _ in range(4)) > 0.97


def test_a_good_draft_is_dropped_when_rows_are_not_free():
    rig = Rig(draft_table(0.9), verify=lambda rows: rows, draft=lambda rows: 0.05 * rows)
    assert rig.speed_up(150, batch=32) > 0.97


@pytest.mark.parametrize("accuracy", [0.5, 0.7, 0.9])
def test_auto_is_about_as_fast_as_the_best_fixed_length(accuracy):
    table = draft_table(accuracy)
    best = max(Rig(table).speed_up(400, draft_len=length) for length in (2, 3, 5, 7))
    assert Rig(table).speed_up(400) > 0.93 * best


@pytest.mark.parametrize(
    ("accuracy", "batch", "best_length", "least"),
    [(0.5, 1, 0, 0.9), (0.95, 1, 16, 0.9), (0.7, 4, 6, 0.85)],  # The last has only 50 steps.
)
def test_a_mixtures_drafts_are_long_or_none_since_early_rows_wake_the_most(
    accuracy, batch, best_length, least
):
    def seconds(**options):
        rng = random.Random(0)

        def verify(rows):
            woken = len({expert for _ in range(rows) for expert in rng.sample(range(8), 2)})
            return (0.04 * flat_to_eight(rows) + 0.96 * max(woken / 8, rows / 32)) / 0.28

        size = {"weight_bytes": 1e9, "sparsity": Sparsity(0.96, 2 / 8)}
        rig = Rig(draft_table(accuracy), verify, target_abilities=size)
        rig.speed_up(500 // batch, batch, **options)
        return rig.now

    assert seconds(draft_len=best_length) / seconds() > least


def test_noisy_timings_do_not_stop_speculation():
    rng = random.Random(0)
    rig = Rig(draft_table(0.7), verify=lambda rows: flat_to_eight(rows) * rng.uniform(0.8, 1.2))
    rig.speed_up(500)
    assert rig.requests[0].speculation.steps < 220


@pytest.mark.parametrize("start", [0, 2, 5, 40])
def test_a_burst_of_slow_passes_does_not_keep_drafts_short(start):
    passes = count()

    def verify(rows):
        is_in_burst = 0 <= next(passes) - start < 6
        return flat_to_eight(rows) * (1.6 if is_in_burst and rows > 2 else 1)

    rigs = Rig(draft_table(0.8), verify), Rig(draft_table(0.8))
    for rig in rigs:
        rig.speed_up(600)
    disturbed, steady = (rig.requests[0].speculation.steps for rig in rigs)
    assert disturbed < 1.1 * steady


@pytest.mark.parametrize("factor", [100, 1000])
def test_a_draft_that_warms_up_slowly_is_soon_tried_again(factor):
    passes = count()
    rig = Rig(draft_table(0.7), draft=lambda rows: cheap(rows) * (1 if next(passes) else factor))
    rig.speed_up(128)
    assert rig.requests[0].speculation.steps < 80


@pytest.mark.parametrize("mishap", ["a slow first pass", "three refusals"])
def test_a_bad_start_does_not_idle_a_draft_that_is_dear_to_catch_up(mishap):
    passes = count(mishap != "a slow first pass")

    def draft(rows):
        return 0.16 * max(1, rows / 4) * (1 if next(passes) else 20)

    rig = Rig(draft_table(0.75 * (mishap != "three refusals")), lambda rows: 0.8 + rows / 5, draft)
    rig.executor.budget.draft_cost = PassCost(0.04, free_rows=4)
    while rig.executor.stats.drafts < (3 if mishap == "three refusals" else 1):
        rig.speed_up(3)
    rig.draft.table = draft_table(0.75)
    requests = [LlmRequest(i, [90 * i] * 57, SamplingParams(max_tokens=64)) for i in range(3)]
    for request in requests:
        run(rig.executor, [request])
    assert sum(request.speculation.steps for request in requests) < 120


def test_a_good_draft_as_slow_as_the_target_costs_little():
    assert Rig(draft_table(0.7), draft=lambda rows: 1).speed_up(600) > 0.97


def test_skipped_draft_passes_are_free_and_are_not_timed():
    def run_with(looks_ahead):
        rig = Rig(draft_table(0.9), draft=lambda rows: 0.2, has_spare_rows=looks_ahead)
        request = LlmRequest(0, [*range(500), 0], SamplingParams(max_tokens=400))
        run(rig.executor, [request])
        assert rig.executor.budget.draft_cost.curve(1) == pytest.approx(0.2, rel=0.15)
        return rig.now, request.speculation.steps

    (seconds, steps), (usual_seconds, usual_steps) = map(run_with, (True, False))
    assert seconds < 0.7 * usual_seconds
    assert steps < usual_steps


def test_an_unsure_draft_stops_early():
    sure = draft_table(0.7)
    is_right = sure.argmax(-1) == counting_table(VOCAB).argmax(-1)
    knows_its_limits = sure.where(is_right[:, None], sure / 30)
    assert Rig(knows_its_limits).speed_up(500) > 1.05 * Rig(sure).speed_up(500)


def right_at_second_try(accuracy):
    return draft_table(accuracy).maximum(counting_table(VOCAB) - 1)


def test_a_drafts_second_choices_fill_the_free_rows():
    table = right_at_second_try(0.5)
    assert Rig(table, runs_side_drafts=True).speed_up(400) > 1.25 * Rig(table).speed_up(400)


@pytest.mark.parametrize(
    ("table", "verify"),
    [
        (draft_table(0.7).maximum(counting_table(VOCAB, 9) - 1), lambda rows: 1 + rows / 12),
        (right_at_second_try(0.8), lambda rows: max(1, rows / 3)),
    ],
    ids=["always wrong", "no free rows"],
)
def test_second_choices_that_do_not_pay_cost_little(table, verify):
    speed_up = Rig(table, verify, runs_side_drafts=True).speed_up(600)
    assert speed_up > 0.97 * Rig(table, verify).speed_up(600)


def test_second_choices_get_children_where_the_draft_runs_them():
    def speed_up(opens):
        rig = Rig(right_at_second_try(0.5), lambda rows: max(1, rows / 24), runs_side_drafts=True)
        rig.draft.runs_side_drafts = opens
        return rig.speed_up(400)

    assert speed_up(True) > 1.1 * speed_up(False)


@pytest.mark.parametrize(
    ("device", "tree_size", "largest"), [("cpu", 3, 3), ("cuda", 3, 3), ("cuda", None, 0)]
)
def test_a_trees_size_is_a_cap_and_a_gpu_gets_trees_only_with_one(device, tree_size, largest):
    rig = Rig(right_at_second_try(0.5), runs_side_drafts=True, device=device, tree_size=tree_size)
    trees = [()]
    rig.executor.stats.record = lambda scheduled, _: trees.extend(
        request.last.draft.parents or () for request in scheduled.all_requests()
    )
    rig.speed_up(100)
    assert max(map(len, trees)) == largest


def test_a_draft_of_one_pass_is_priced_as_one():
    def first_pass_only(_):
        return 0 if rig.draft.feeds[0].drafts else 0.9

    rig = Rig(draft_table(0.85), draft=first_pass_only, drafts_in_one_pass=True)
    assert rig.speed_up(400) > 2
    assert rig.executor.budget.draft_cost.curve(1) == pytest.approx(0.9, rel=0.1)


def test_a_request_with_its_own_length_gets_no_side_drafts():
    rig = Rig(right_at_second_try(0), runs_side_drafts=True)
    rig.speed_up(20, draft_len=3)
    assert rig.requests[0].speculation.accepted == 0


def test_speculation_comes_back_when_the_draft_becomes_good():
    rig = Rig(draft_table(0))
    rig.speed_up(300)
    rig.draft.table = draft_table(1)
    assert rig.speed_up(600) > 2


def test_the_draft_does_not_read_a_long_prompt_for_a_few_tokens():
    rig = Rig(draft_table(1))
    run(rig.executor, [LlmRequest(0, [0] * 2000, SamplingParams(max_tokens=4))])
    assert not rig.draft.feeds
    run(rig.executor, [LlmRequest(0, [0] * 2000, SamplingParams(max_tokens=400))])
    assert rig.draft.feeds


def test_a_budget_too_large_for_a_float_is_no_limit():
    request = LlmRequest(0, [0], SamplingParams(max_tokens=10**400, stop_token_ids=[5]))
    assert run(Rig(draft_table(1)).executor, [request]) == [[1, 2, 3, 4, 5]]


def test_a_good_match_is_copied_without_running_the_model():
    rig = Rig(draft_table(0.5), copies=True)
    assert rig.speed_up(300, prediction=range(1, 301)) > 6
    assert not rig.draft.feeds


def test_a_wrong_prediction_gives_way_to_the_model():
    rig = Rig(draft_table(0.9), copies=True)
    assert rig.speed_up(300, prediction=range(300, 0, -1)) > 3


def test_a_request_with_its_own_length_gets_exactly_that():
    rig = Rig(draft_table(0), draft=lambda rows: 5)
    rig.speed_up(20, draft_len=3)
    assert rig.requests[0].speculation.drafted == 3 * 16 + 2 + 1


def test_a_users_drafter_is_used_only_while_it_pays():
    def drafter(step):
        return FunctionDrafter(lambda r: [(r.tokens[-1] + step + i) % VOCAB for i in range(30)])

    assert Rig([0.0], model=drafter(1)).speed_up(300) > 5
    assert Rig([0.0], lambda rows: 1 + rows / 8, model=drafter(2)).speed_up(600) > 0.97


@pytest.mark.parametrize(
    ("reason", "accuracy", "costs", "work"),
    [
        ("low_acceptance", 0, {"draft": lambda rows: 0.3}, {}),
        ("slow_draft", 0.7, {"draft": lambda rows: 1}, {}),
        ("costly_rows", 0.9, {"verify": lambda rows: rows}, {"batch": 8}),
        ("switched_off", 1, {}, {"draft_len": 0}),
    ],
)
def test_the_main_reason_for_no_drafts_is_the_true_one(reason, accuracy, costs, work):
    rig = Rig(draft_table(accuracy), **costs)
    rig.speed_up(200, **work)
    stats = rig.executor.stats
    assert stats.auto_skips.most_common(1)[0][0] == reason
    if len(rig.requests) == 1:  # A batch ends with fewer rows, which auto prices anew.
        assert stats.auto_speed_up == pytest.approx(1, abs=0.02)
    steps = sum(request.speculation.steps - 1 for request in rig.requests)
    assert stats.auto_skips.total() + stats.drafts == steps


def test_a_draft_that_is_far_behind_says_so():
    rig = Rig(draft_table(1))
    run(rig.executor, [LlmRequest(0, [0] * 2000, SamplingParams(max_tokens=6))])
    assert rig.executor.stats.auto_skips.keys() == {"timing_plain", "catching_up", "no_room"}


def test_the_expected_gain_is_near_the_real_one():
    rig = Rig(draft_table(0.7))
    assert rig.speed_up(600) == pytest.approx(rig.executor.stats.auto_speed_up, rel=0.25)


def test_drafts_and_time_are_counted_for_their_source(monkeypatch):
    rig = Rig(draft_table(0.5), copies=True)
    monkeypatch.setattr("specstep.executor.stats.time.perf_counter", lambda: rig.now)
    rig.speed_up(100, prediction=range(1, 51))
    stats, [request] = rig.executor.stats, rig.requests
    copied = request.prediction_speculation
    assert stats.accepted_by_source["copy"] == copied.accepted > 40
    assert stats.drafted_by_source["model"] == request.speculation.drafted - copied.drafted > 0
    assert sum(stats.seconds.values()) == pytest.approx(rig.now)
    assert 0 < stats.seconds["draft"] < request.speculation.steps <= stats.seconds["target"]


def test_one_slow_first_pass_does_not_distort_the_estimate():
    cost = PassCost(1, free_rows=10)
    for rows, seconds in [(4, 500), *[(4, 2), (1, 2), (64, 8)] * 4]:
        cost.record(rows, seconds)
    assert [cost.curve(rows) for rows in (1, 4, 64)] == pytest.approx([2, 2, 8], rel=0.03)
