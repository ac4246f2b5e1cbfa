"""Nothing about the process or its host may change an answer."""

from tests.kernels.processes import script_output


def test_results_have_their_own_memory_under_a_tracer():
    script = """
        import sys, numpy as np

        def tracer(frame, event, argument):
            if frame.f_code.co_filename.endswith("memory.py"):
                frame.f_locals
                return tracer

        sys.settrace(tracer)
        from poolsmith import max_pool
        for tracing in (None, tracer):
            sys.settrace(tracing)
            results = [max_pool(np.full((512, 512), n, "f"), 2) for n in range(3)]
            print(*(int(result.max()) for result in results))
    """
    assert script_output(script).splitlines() == ["0 1 2"] * 2


def test_a_lack_of_memory_names_what_needed_it():
    script = """
        import resource, numpy as np, poolsmith as ps
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
        x = np.broadcast_to(np.float32(1), 10**9 + 10**6)
        for kernel, stride in ((10**9, 1000), (2, 1)):
            try:
                ps.avg_pool(x, kernel, stride)
            except MemoryError as error:
                print(isinstance(error, ps.PoolingError), error)
    """
    scratch, output = script_output(script, OPENBLAS_NUM_THREADS="1").splitlines()
    assert scratch.startswith("True out of memory") and "working memory" in scratch
    assert output.startswith("True the output would have shape")
