def test_the_gpu_checks_own_code_runs():
    from benchmarks import gpu_check
    from tests.synthetic import CPU

    for name, compute, tested, *_ in gpu_check.checks(CPU):
        if "against" not in name and "glyphs" not in name:
            assert compute(tested).abs().sum() > 0, name
