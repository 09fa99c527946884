"""A task's peak comes from its own samples alone."""

from taskmanager.limits.peaks import Peaks, Sample


def test_an_early_peak_outlasts_the_merging_of_samples_and_stays_with_its_task():
    peaks = Peaks()
    for second in range(1000):
        peaks.add(Sample(900 if second == 3 else 10, 0, second))
    peaks.add(Sample(20, 0, 999.5))
    assert peaks.of_task(0, 999.2, -1) == 900
    peaks.forget_until(999.2)
    assert peaks.of_task(999.3, 1000, -1) == 20
    assert peaks.of_task(1000, 1001, -1) == -1


def test_a_spike_between_samples_counts_and_mapped_files_do_not():
    peaks = Peaks()
    peaks.add(Sample(10, 500, 1))
    assert peaks.of_task(0, 2, 505) == 10
    assert peaks.of_task(0, 2, 800) == 300
