"""The library under interrupts, signal handlers, threads and closed descriptors."""

import psutil

from gpumemd.units import GIB
from harness import is_gone, wait_for

WATCHING = """
    import gpumemd, os, signal, threading
    monitor = gpumemd.MemoryMonitor().start()
    gpumemd.process_usage()
"""


def test_answers_stay_right_after_interrupts(node, gpu, job):
    other = job()
    gpu.hold(other.pid, 7 * GIB)
    worker = job(WATCHING)
    answers = worker.do(f"""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + turn / 7000)
                while True:
                    gpumemd.process_usage(), monitor.peaks
            except KeyboardInterrupt:
                print(gpumemd.process_usage({other.pid}).gpu_memory_bytes)
    """)
    assert answers.split() == [str(7 * GIB)] * 30
    gpu.hold(worker.pid, 2 * GIB)
    assert worker.value("[monitor.peak_gpu_bytes, monitor.peaks.note]") == [2 * GIB, None]


def test_a_handler_may_ask_between_a_calls_connect_and_its_question(gpu, job):
    worker = job(WATCHING)
    gpu.hold(worker.pid, GIB)
    worker.do("""
        answers = [gpumemd.process_usage().gpu_memory_bytes]
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "send":
                sys.setprofile(None)
                answers.append(gpumemd.process_usage().gpu_memory_bytes)
        sys.setprofile(interrupt)
        answers.append(gpumemd.process_usage().gpu_memory_bytes)
    """)
    assert worker.value("answers") == [GIB] * 3


def test_signal_handlers_and_threads_may_ask_at_any_time(gpu, job):
    worker = job(WATCHING)
    gpu.hold(worker.pid, GIB)
    worker.do("""
        answers = []
        def ask(*_):
            answers.extend([gpumemd.process_usage().gpu_memory_bytes, monitor.peak_gpu_bytes])
        threads = [threading.Thread(target=ask) for _ in range(20)]
        [thread.start() for thread in threads]
        signal.signal(signal.SIGALRM, ask)
        for turn in range(20):
            signal.setitimer(signal.ITIMER_REAL, 0.0001 + turn / 50000)
            ask()
        [thread.join() for thread in threads]
    """)
    assert worker.value("[list(set(answers)), len(answers) > 80]") == [[GIB], True]


def test_the_library_keeps_no_descriptor_in_the_job(gpu, job):
    worker = job("import os; before = os.listdir('/proc/self/fd')")
    worker.do(WATCHING)
    gpu.hold(worker.pid, GIB)
    assert worker.value("[monitor.peak_gpu_bytes, os.listdir('/proc/self/fd') == before]") == [GIB, True]


def test_a_sampler_does_not_stay_with_a_job_that_runs_another_program(gpu, job):
    worker = job(WATCHING)
    samplers = psutil.Process(worker.pid).children()
    worker.do("os.execvp('sh', ['sh', '-c', 'echo done; exec cat'])")
    assert len(samplers) == 2
    wait_for(lambda: all(map(is_gone, samplers)))
