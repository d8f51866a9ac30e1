import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.evaluation.samplers import STREAM_SCENARIOS, UNKNOWN_TARGET, sample_stream


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from(list(STREAM_SCENARIOS.values())), st.integers(0, 2), st.booleans())
def test_sample_stream_uses_each_image_once_with_correct_target(seed, scenario, negatives_per_class, adjacent_shots):
    rng, shot_counts = np.random.default_rng(seed), [1, 3, 5]
    class_sizes = rng.integers(6, 30, 10).tolist()
    sample = sample_stream(
        rng,
        class_sizes,
        shot_counts,
        4,
        scenario,
        negatives_per_class=negatives_per_class,
        adjacent_shots=adjacent_shots,
    )
    images = [*(image for images in sample.support for image in images), *sample.negatives, *sample.objects]
    assert len(set(images)) == len(images)
    assert list(map(len, sample.support)) == shot_counts
    assert len(sample.negatives) == 4 * negatives_per_class
    target_by_class = {class_index: target for target, shots in enumerate(sample.support) for class_index, _ in shots}
    assert list(sample.targets) == [
        target_by_class.get(class_index, UNKNOWN_TARGET) for class_index, _ in sample.objects
    ]
