import os
from functools import partial

from benchmarks import gpu_check
from benchmarks.gpu_cases import checks
from benchmarks.gpu_check import Outcome
from tests.synthetic import CPU


def test_each_cases_own_code_runs():
    slow_or_repeated = ("against", "glyphs", "float16", "dinov3")
    for check in checks(CPU, memory=0):
        if not any(word in check.name for word in slow_or_repeated):
            assert check.compute(check.tested).abs().sum() > 0, check.name


def test_it_goes_on_after_an_error_and_a_crash_and_reports_both():
    named_work = [
        ("raises", partial(int, "x")),
        ("crashes", partial(os._exit, 1)),
        ("works", partial(Outcome, "works", True, "")),
    ]
    outcomes = list(gpu_check.run_isolated(named_work, "fork"))
    assert [outcome.passed for outcome in outcomes] == [False, False, True]
    report = gpu_check.bug_report("a GPU", outcomes)
    assert "1 passed, 2 failed\nFAILED raises: ValueError" in report and "FAILED crashes" in report
