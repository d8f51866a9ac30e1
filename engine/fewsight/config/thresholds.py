"""The tuned thresholds of tracking and clustering."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SimilarityThresholds:
    """Normalized similarities of embeddings: 0 between the gallery's classes, 1 for the same image."""

    related: float = 0.35  # Below it, a moving box has jumped to another object.
    same_cluster: float = 0.7  # Strict: two groups can get one label, but a mixed group enrolls a wrong one.
    same_instance: float = 0.87  # A jittered crop stays above it, and another class below it.
    duplicate: float = 0.97


@dataclass(frozen=True, slots=True)
class TrackerConfig:
    """Times are seconds of stream time. Shifts are fractions of a box's size."""

    # Motion model. A step is the displacement in one frame.
    initial_step_std: float = 0.1
    initial_speed_std: float = 0.15  # Of the speed.
    step_std: float = 0.02  # Process noise for each frame, as is the next.
    speed_std: float = 0.05
    max_travel_std: float = 0.3
    shape_gain: float = 0.5
    min_step_fraction: float = 0.5  # Of the median frame interval.
    scene_velocity_tolerance: float = 0.35  # Of the scene's speed.
    min_motion_shift: float = 0.15  # More than a detector's jitter.
    min_travel: float = 0.5
    stationary_after_s: float = 1.0

    # Box association. `tracking.kernels.pair_costs` has the scale of the costs.
    low_score_cost: float = 3.0
    missed_cost: float = 1.0
    unverified_missed_cost: float = 3.0
    outside_cost: float = 2.0  # For a tracklet that is predicted to have left the frame.
    max_first_step: float = 0.4  # Of the frame's longer side.
    max_starting_step: float = 2.5
    lost_timeout_s: float = 0.5
    traveling_timeout_s: float = 1.5  # For an object in transit that a detector has missed inside the frame.
    missed_frame_timeout: float = 3.5  # In frame intervals, so that two frames of a slow camera may miss an object.
    edge_margin: float = 0.01  # Of the frame's shorter side. A detector's box may end just short of the edge.
    border_fraction: float = 1 / 3  # Of the frame. A truncated object that stays within it has not entered.

    # Split and merged boxes.
    min_coverage: float = 0.7  # Of a box's area, by the box that it is inside.
    min_fragment_coverage: float = 0.5  # For a box that already is a fragment.
    min_fragment_area: float = 0.1  # Of its object's.
    max_fragment_gap: float = 0.2
    split_timeout_s: float = 1.0

    # Embedding gate.
    max_embedding_age_s: float = 1.0
    initial_embedding_interval_s: float = 0.1  # For a moving object, until it has `initial_crop_count` crops.
    moving_embedding_interval_s: float = 0.5
    initial_crop_count: int = 3
    truncated_crop_weight: float = 0.02

    # Continuity. Without it, a box may hold another object than in the previous frame.
    max_continuous_gap_s: float = 0.25
    min_swap_difference: float = 3.0  # Mean difference of consecutive thumbnails, in intensity levels.
    swap_difference_ratio: float = 2.5  # To the tracklet's running mean of that difference.
    min_pixel_correlation: float = 0.7
    difference_momentum: float = 0.75

    # Identity.
    evidence_length: int = 12
    stationary_decay_s: float = 0.1  # A stationary object can be swapped, so its earlier crops decay.
    resting_decay_s: float = 2.0  # The same for one that a detector follows.
    occlusion_timeout_s: float = 0.6
    poor_quality_ratio: float = 0.25  # Of the track's best crop.
    min_outcome_probability: float = 0.1  # Below it, a crop contradicts its track.

    # Events.
    confirmation_s: float = 0.24
    confirmation_observations: int = 5  # Fewer below 20 frames a second.
    miss_weight: float = 0.5  # Against a detection, before confirmation.
    change_confirmation_s: float = 0.6
    good_crop_timeout_s: float = 2.0
    certain_unknown_score: float = 0.9
    fast_object_observations: int = 3

    # Counting lines.
    line_margin: float = 0.25  # Of the box's extent across the line.
    line_extension_frames: int = 2

    # Stations.
    gather_timeout_s: float = 0.5  # How long the first camera's event waits for the others'.
    displacement_timeout_s: float = 2.0


SIMILARITY = SimilarityThresholds()
TRACKING = TrackerConfig()
