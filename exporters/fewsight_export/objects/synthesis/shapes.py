"""Procedural objects. Each generator returns a `Surface` whose longer side is about `length` pixels."""

from collections.abc import Callable
from itertools import pairwise

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.artwork import draw_label, draw_text, generate_artwork, generate_material
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.sampler import Color, Sampler, convert_hsv
from fewsight_export.objects.synthesis.shading import Finish, Surface, inflate_mask

ShapeGenerator = Callable[[Sampler, SceneAssets, int], Surface]

_MIN_WIDTH = 8


def generate_box(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A printed carton, a parcel or a plain block, with up to two side faces in view."""
    size = _sample_size(sampler, length, 5 if sampler.sample_bool(0.25) else 2)
    generate_face = sampler.sample_weighted({generate_artwork: 7, _generate_cardboard: 1.5, generate_material: 1.5})
    front = generate_face(sampler, assets, size)
    max_depth = size[0] * sampler.choice([0, 0.1, 0.25, 0.6])
    depth_x, depth_y = (int(max_depth * sampler.random()) for _ in range(2))
    width, height = size
    full_size = (width + depth_x, height + depth_y)
    albedo = cv2.copyMakeBorder(front, 0, depth_y, 0, depth_x, cv2.BORDER_REFLECT)
    alpha = drawing.create_mask(full_size)
    drawing.draw_polygon(alpha, drawing.create_rounded_rectangle(size, width * sampler.uniform(0, 0.35) ** 2), 255)
    heights = inflate_mask(alpha, sampler.sample_log_uniform(1, 10))
    side = generate_face(sampler, assets, full_size) if max_depth and sampler.sample_bool(0.4) else albedo.copy()
    for edge in np.array([[(width, 0), size], [(0, height), size]]) - 1 if max_depth else ():
        face_mask = drawing.create_mask(full_size)
        drawing.draw_polygon(face_mask, np.vstack([edge, edge[::-1] + np.array([depth_x, depth_y])]), 255)
        drawing.paste(albedo, cv2.convertScaleAbs(side, alpha=sampler.uniform(0.45, 1.1)), face_mask, 0, 0)
        alpha = cv2.max(alpha, face_mask)
    heights += sampler.sample_noise(full_size, length / 4) * sampler.uniform(0, 1.5)
    return Surface(albedo, alpha, heights, sampler.sample_weighted({"matte": 1, "glossy": 1}))


def generate_pouch(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A bag, a wrapped bar or a mailer: wrinkled film with sealed ends."""
    size = width, height = _sample_size(sampler, length, 5 if sampler.sample_bool(0.3) else 1.8)
    x, y = drawing.create_grid(size)
    albedo = (generate_artwork if sampler.sample_bool(0.85) else generate_material)(sampler, assets, size)
    waist, roughness = sampler.uniform(-0.08, 0.2), sampler.uniform(0.005, 0.05)
    half_width = 0.92 - waist * (1 - y**2) + sampler.sample_noise(size, length / 4) * roughness
    half_height = 0.95 - sampler.uniform(-0.04, 0.08) * (1 - x**2) + sampler.sample_noise(size, length / 4) * roughness
    alpha = ((abs(x) < half_width) & (abs(y) < half_height)).view(np.uint8) * 255
    seal_start = sampler.uniform(0.7, 0.95)
    is_seal = abs(y) > seal_start
    bulge = np.sqrt((1 - (x / half_width) ** 2).clip(0)) * (1 - (y / seal_start) ** 4).clip(0)
    folds = sampler.sample_noise(size, length * sampler.uniform(0.08, 0.4), length * sampler.uniform(0.08, 0.4))
    wrinkles = abs(folds) * sampler.uniform(0.5, 5) + abs(sampler.sample_noise(size, length / 14)) * sampler.random()
    ridges = np.sin((x * width if sampler.sample_bool(0.5) else y * height) * 0.7) * sampler.uniform(0, 0.6)
    heights = bulge * width * sampler.uniform(0.05, 0.3) + wrinkles * (length / 128) + is_seal * ridges
    if sampler.sample_bool(0.35):
        albedo[is_seal[:, 0]] = sampler.sample_color()
    # The print follows the folds.
    map_x, map_y = ((axis + 1) * side / 2 + folds * roughness * 50 for axis, side in ((x, width), (y, height)))
    albedo = cv2.remap(albedo, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    if sampler.sample_bool(0.15):  # Clear film around the contents.
        alpha[(abs(x) > sampler.uniform(0.6, 0.9)) | is_seal] //= 3
    return Surface(albedo, alpha, heights, sampler.sample_weighted({"glossy": 6, "metallic": 2, "matte": 1}))


def generate_container(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A can, cup, jar, tube or bottle from the side, with one end in view if it is tilted."""
    is_bottle = sampler.sample_bool(0.5)
    aspect_ratio = sampler.uniform(1.7, 4.2) if is_bottle else sampler.uniform(0.7, 2.8)
    size = width, height = round(length / max(aspect_ratio, 1)), round(length * min(aspect_ratio, 1))
    positions = np.linspace(0, 1, height, dtype=np.float32)
    cap_end = sampler.uniform(0.03, 0.2)
    if is_bottle:
        neck_end, neck_radius = cap_end + sampler.uniform(0, 0.6) ** 3, sampler.uniform(0.28, 0.7)
        shoulder = ((positions - neck_end) / sampler.uniform(0.04, 0.3)).clip(0, 1)
        radii = neck_radius + (1 - neck_radius) * np.sin(shoulder * np.pi / 2)
        radii *= 1 - sampler.uniform(0, 0.1) * np.sin(positions * sampler.uniform(4, 12)) ** 2
    else:
        radii = 1 - sampler.choice([0, sampler.uniform(0, 0.4)]) * positions
    is_clear = sampler.sample_bool(0.45 if is_bottle else 0.08)
    albedo = generate_material(sampler, assets, size, _sample_metal_color(sampler) if is_clear else None)
    alpha, heights = _revolve_profile(radii, width)
    label_rows = slice(int(height * sampler.uniform(0.2, 0.5)), int(height * sampler.uniform(0.6, 1)))
    if not is_clear and sampler.sample_bool(0.6):
        label_rows = slice(None)
    cap_rows = slice(int(height * cap_end))
    if is_clear:
        heights += np.sin(positions * sampler.uniform(20, 90))[:, None] * sampler.uniform(0, 1)
        heights += sampler.sample_noise(size, length / 12) * sampler.uniform(0, 1.5)
        opacity = sampler.uniform(0.28, 0.6) + 0.6 * (1 - heights / (radii[:, None] * width / 2)).clip(0, 1)
        if sampler.sample_bool(0.6):  # A liquid, up to some level.
            liquid_rows = slice(int(height * sampler.uniform(0.15, 0.7)), None)
            albedo[liquid_rows] = (albedo[liquid_rows] + np.array(sampler.sample_color())) / 2
            opacity[liquid_rows] += sampler.uniform(0, 0.3)
        opacity[cap_rows] = 1
    else:
        opacity = np.ones_like(heights)
    if sampler.sample_bool(0.55 if is_clear else 0.8):
        albedo[label_rows] = generate_artwork(sampler, assets, size)[label_rows]
        opacity[label_rows] = 1
    albedo[cap_rows] = sampler.sample_color() if is_bottle else _sample_metal_color(sampler)
    alpha = (alpha * opacity.clip(0, 1)).astype(np.uint8)
    surface = Surface(albedo, alpha, heights, sampler.sample_weighted({"glossy": 5, "metallic": 3, "matte": 1}))
    tilt = sampler.uniform(0.03, 0.25) if is_bottle or sampler.sample_bool(0.5) else sampler.uniform(0.2, 0.95)
    return _tilt_solid(sampler, assets, surface, float(radii[0]), tilt)


def generate_rod(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A pen, screw, battery or screwdriver: cylinders of several radii and colors on one axis."""
    size = width, height = max(_MIN_WIDTH, int(length / sampler.sample_log_uniform(3, 16))), length
    is_metal = sampler.sample_bool(0.45)
    albedo = generate_material(sampler, assets, size, _sample_metal_color(sampler) if is_metal else None)
    radii = np.ones(height, np.float32)
    boundaries = [0, *sorted(sampler.sample(range(1, height), sampler.randint(1, 4))), height]
    for start, stop in list(pairwise(boundaries))[1:]:
        radius = sampler.choice([1, sampler.uniform(0.35, 1)])
        radii[start:stop] = np.linspace(radius, sampler.choice([radius, radius, 0.3]), stop - start)
        if is_metal and sampler.sample_bool(0.6):  # A thread.
            radii[start:stop] *= 0.88 + 0.12 * np.sin(np.arange(stop - start) * sampler.uniform(0.8, 2))
        elif sampler.sample_bool(0.6):
            albedo[start:stop] = sampler.sample_color()
    return Surface(albedo, *_revolve_profile(radii, width), "metallic" if is_metal else "glossy")


def generate_disc(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A lid, tub, coin, washer, nut or gear from above."""
    is_part = sampler.sample_bool(0.5)
    size = _sample_size(sampler, length, 1.15 if is_part or sampler.sample_bool(0.6) else 2)
    x, y = drawing.create_grid(size)
    exponent = 2 if is_part else sampler.choice([2, 2, 3, 5])
    radii = (abs(x) ** exponent + abs(y) ** exponent) ** (1 / exponent)
    angles = np.arctan2(y, x)
    outline, hole_radius = np.ones_like(radii), 0.0
    if is_part:
        color = _sample_metal_color(sampler) if sampler.sample_bool(0.7) else None
        albedo = generate_material(sampler, assets, size, color)
        if sampler.sample_bool(0.35):
            sector = 2 * np.pi / sampler.choice([4, 6, 6, 6, 8])
            outline *= np.cos(sector / 2) / np.cos(angles % sector - sector / 2)
        elif sampler.sample_bool(0.3):
            outline -= sampler.uniform(0.04, 0.18) * (np.sin(angles * sampler.randint(8, 28)) > 0)
        hole_radius = sampler.uniform(0.15, 0.7) * float(outline.min()) if sampler.sample_bool(0.6) else 0
    else:
        albedo = generate_artwork(sampler, assets, size)
    alpha = ((radii < outline) & (radii >= hole_radius)).view(np.uint8) * 255
    heights = inflate_mask(alpha, sampler.uniform(2, 10))
    for _ in range(sampler.randint(0, 3)):
        heights += np.tanh((radii - sampler.uniform(0.4, 0.95)) * 25) * sampler.uniform(-3, 3)
    if sampler.sample_bool(0.45):
        albedo[radii > sampler.uniform(0.6, 0.92)] = sampler.sample_color()
    return Surface(albedo, alpha, heights, _sample_finish(sampler))


def generate_blob(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """Produce, bread, a stone or something crumpled."""
    size = _sample_size(sampler, length, sampler.choice([1.1, 1.6, 4]))
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    irregularity, decay = sampler.sample_log_uniform(0.02, 0.4), sampler.uniform(0.8, 2)
    harmonics = np.arange(2, 12)[:, None]
    amplitudes = sampler.arrays.normal(0, irregularity, harmonics.shape) / harmonics**decay
    radii = np.exp((amplitudes * np.sin(harmonics * angles + sampler.arrays.uniform(0, 7, harmonics.shape))).sum(0))
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    points[:, 0] += sampler.choice([0, 0, sampler.uniform(0, 1.5)]) * points[:, 1] ** 2
    alpha = drawing.create_mask(size)
    drawing.draw_polygon(alpha, (points - points.min(0)) / np.ptp(points, axis=0) * (np.array(size) - 1), 255)
    albedo = generate_material(sampler, assets, size)
    if sampler.sample_bool(0.1):
        draw_label(sampler, assets, albedo)
    bumps = abs(sampler.sample_fractal_noise(size, length * sampler.sample_log_uniform(0.04, 0.4)))
    heights = inflate_mask(alpha) * sampler.uniform(0.4, 1) + bumps * sampler.sample_log_uniform(0.1, 6)
    return Surface(albedo, alpha, heights, sampler.sample_weighted({"matte": 4, "glossy": 4, "metallic": 1}))


def generate_assembly(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A tool, toy, key, mug or bracket: a body with limbs, loops and holes."""
    size = _sample_size(sampler, length, 3)
    extent = np.array(size)
    is_metal = sampler.sample_bool(0.35)
    albedo = generate_material(sampler, assets, size, _sample_metal_color(sampler) if is_metal else None)
    alpha = drawing.create_mask(size)
    joints = extent * np.array([(sampler.uniform(0.3, 0.7), y) for y in (0.2, 0.5, 0.8)])
    color_probability = sampler.choice([0, 0.3, 0.7])
    for part_index in range(sampler.randint(2, 9)):
        part = drawing.create_mask(size)
        joint = sampler.choice(joints)
        kind = sampler.choice(["limb", "limb", "limb", "plate", "ball", "loop"]) if part_index else "body"
        if kind == "body":
            thickness = max(3, int(size[0] * sampler.sample_log_uniform(0.1, 0.6)))
            cv2.polylines(part, [joints.astype(np.int32)], False, 255, thickness, cv2.LINE_AA)
        elif kind == "limb":
            points = np.vstack([joint, extent * sampler.arrays.uniform(0.08, 0.92, (sampler.randint(1, 2), 2))])
            thickness = max(3, int(size[0] * sampler.uniform(0.05, 0.2)))
            cv2.polylines(part, [points.astype(np.int32)], False, 255, thickness, cv2.LINE_AA)
        else:
            axes = size[0] * sampler.arrays.uniform(0.3, 0.7, 2)
            center = joint + np.array([axes[0] / 2 * sampler.choice([-1, 1]) if kind == "loop" else 0, 0])
            rectangle = (
                tuple(center),
                tuple(axes),
                0 if kind == "loop" else sampler.choice([0, sampler.random() * 90]),
            )
            if kind == "plate":
                drawing.draw_polygon(part, cv2.boxPoints(rectangle), 255)
            else:
                cv2.ellipse(part, rectangle, 255, max(3, size[0] // 12) if kind == "loop" else cv2.FILLED, cv2.LINE_AA)
        if sampler.sample_bool(color_probability):
            albedo[part > 0] = sampler.sample_color()
        alpha = cv2.max(alpha, part)
    if not is_metal and sampler.sample_bool(0.5):  # Paint that does not follow the parts.
        albedo[sampler.sample_fractal_noise(size, length / 3) > sampler.uniform(0, 1)] = sampler.sample_surface_color()
    heights = inflate_mask(alpha, sampler.sample_log_uniform(2, 40))
    heights += sampler.sample_noise(size, length / 10) * sampler.uniform(0, 1.5)
    return Surface(albedo, alpha, heights, "metallic" if is_metal else _sample_finish(sampler))


def generate_figure(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A toy, a casting or a root: a trunk with tapered, jointed limbs, which occlude each other."""
    size = (length, length)
    alpha, heights = drawing.create_mask(size), np.zeros(size, np.float32)
    hue, saturation = sampler.uniform(0.03, 0.13), sampler.uniform(0, 0.7)
    color = convert_hsv(hue, saturation, sampler.uniform(0.4, 1)) if sampler.sample_bool(0.6) else None
    albedo, second_color = generate_material(sampler, assets, size, color), sampler.sample_color()
    if sampler.sample_bool(0.6):
        second_color = convert_hsv(hue, sampler.uniform(0, 0.5), sampler.choice([0.1, 0.3, 0.95]))
    if sampler.sample_bool(0.6):
        opacity = (sampler.sample_fractal_noise(size, length / 4) - 0.4) * sampler.sample_log_uniform(1, 10)
        albedo = drawing.blend(albedo, drawing.create_canvas(size, second_color), opacity.clip(0, 1))
    half_length, trunk_radius = sampler.uniform(0.04, 0.24), sampler.uniform(0.07, 0.15)
    leg_angle, leg_spread = sampler.gauss(np.pi / 2, 0.3), sampler.choice([0.15, 0.3, 2])
    # Each part is a start along the trunk, a direction, a length, and its radii at the start and the end.
    parts = [(-half_length, 0.0, 2 * half_length, trunk_radius, trunk_radius * sampler.uniform(0.8, 1.1))]
    parts.append(
        (half_length, sampler.gauss(-0.7, 0.5), sampler.uniform(0.12, 0.25), 0.07, sampler.uniform(0.03, 0.08))
    )
    for _ in range(sampler.randint(2, 6)):
        start = half_length * sampler.choice([-1, 1]) + sampler.gauss(0, 0.04)
        angle = sampler.gauss(leg_angle, leg_spread) if sampler.sample_bool(0.85) else sampler.gauss(np.pi, 0.6)
        parts.append(
            (start, angle, sampler.uniform(0.2, 0.4), sampler.uniform(0.03, 0.07), sampler.uniform(0.012, 0.03))
        )
    for part_index, (start, angle, part_length, start_radius, end_radius) in enumerate(parts):
        part, point = drawing.create_mask(size), np.array([0.5 + start, 0.45])
        for radius in np.linspace(start_radius, end_radius, 4) * length:
            angle += sampler.gauss(0, 0.25) if part_index else 0
            end = point + part_length / 4 * np.array([np.cos(angle), np.sin(angle)])
            cv2.polylines(
                part, [(np.array([point, end]) * length).astype(np.int32)], False, 255, max(2, int(2 * radius))
            )
            point = end
        tip = drawing.create_mask(size)  # A head, foot or knob.
        tip_size = end_radius * length * sampler.uniform(1.5, 2.5) if part_index else 0
        ellipse = (tuple(point * length), (tip_size, tip_size * sampler.uniform(1, 2)), sampler.uniform(0, 180))
        part |= cv2.ellipse(tip, ellipse, 255, cv2.FILLED)
        if sampler.sample_bool(0.35):
            albedo[sampler.choice([tip, part]) > 0] = second_color
        heights = np.maximum(heights, (inflate_mask(part) + sampler.uniform(0, 0.08) * length) * (part > 0))
        alpha |= part
    bumps = abs(sampler.sample_fractal_noise(size, length * sampler.uniform(0.05, 0.15))) * sampler.uniform(0, 0.025)
    heights = drawing.blur(heights, 2) + bumps * length
    occlusion = (drawing.blur(heights, length / 8) - heights).clip(0) * (sampler.uniform(0, 40) / length)
    albedo = drawing.multiply(albedo, np.exp(sampler.sample_noise(size, length / 7) * 0.12 - occlusion))
    return Surface(albedo, cv2.blur(alpha, (2, 2)), heights, sampler.sample_weighted({"matte": 1, "glossy": 1}))


def generate_device(sampler: Sampler, assets: SceneAssets, length: int) -> Surface:
    """A phone, remote control, circuit board, blister pack or drilled plate."""
    size = width, height = _sample_size(sampler, length, 3.5)
    albedo = generate_material(sampler, assets, size, sampler.sample_color())
    alpha = drawing.create_mask(size)
    drawing.draw_polygon(alpha, drawing.create_rounded_rectangle(size, width * sampler.uniform(0, 0.3)), 255)
    heights = inflate_mask(alpha, sampler.uniform(2, 12))
    if sampler.sample_bool(0.5):  # A screen, with a reflection.
        top = int(height * sampler.uniform(0.02, 0.15))
        screen = np.s_[top : sampler.choice([-top - 1, height // 2]), width // 12 : -width // 12]
        reflection = sampler.sample_noise(size, length * sampler.uniform(0.3, 1)) * sampler.uniform(0, 70)
        albedo[screen] = (reflection[screen].clip(0, 170)[..., None] + sampler.arrays.uniform(10, 40, 3)).astype(int)
    if sampler.sample_bool(0.6):
        pitch, color = max(5, width // sampler.randint(2, 5)), sampler.sample_color()
        buttons, is_round, density = drawing.create_mask(size), sampler.sample_bool(0.6), sampler.choice([0.3, 1, 1])
        radius = max(1, int(pitch * sampler.uniform(0.15, 0.38)))
        for y in range(pitch // 2 + sampler.choice([2, height // 2]), height - pitch // 2, pitch):
            for x in range((width % pitch + pitch) // 2, width - pitch // 3, pitch):
                if sampler.sample_bool(density):
                    cv2.circle(buttons, (x, y), radius, 255, cv2.FILLED)
                    if not is_round:
                        cv2.rectangle(buttons, (x - radius, y - radius), (x + radius, y + radius), 255, cv2.FILLED)
        if sampler.sample_bool(0.2):
            alpha &= ~buttons
        albedo[buttons > 0] = color
        heights += inflate_mask(buttons) * sampler.uniform(-0.5, 0.8)
    if sampler.sample_bool(0.4):
        draw_text(sampler, albedo, sampler.sample_color(), width * sampler.uniform(0.2, 0.7))
    return Surface(albedo, alpha, heights, _sample_finish(sampler))


SHAPE_WEIGHTS: dict[ShapeGenerator, float] = {
    generate_box: 23,
    generate_pouch: 20,
    generate_container: 16,
    generate_rod: 7,
    generate_disc: 9,
    generate_blob: 9,
    generate_assembly: 10,
    generate_figure: 9,
    generate_device: 6,
}


def _sample_size(sampler: Sampler, length: int, max_aspect_ratio: float) -> Size:
    return max(_MIN_WIDTH, int(length / sampler.sample_log_uniform(1, max_aspect_ratio))), length


def _sample_finish(sampler: Sampler) -> Finish:
    return sampler.sample_weighted({"matte": 1, "glossy": 2, "metallic": 1})


def _sample_metal_color(sampler: Sampler) -> Color:
    if sampler.sample_bool(0.2):  # Brass, copper or rust.
        return convert_hsv(sampler.uniform(0.04, 0.14), sampler.uniform(0.3, 0.7), sampler.uniform(0.4, 0.9))
    return convert_hsv(sampler.random(), sampler.uniform(0, 0.12), sampler.uniform(0.25, 0.9))


def _generate_cardboard(sampler: Sampler, assets: SceneAssets, size: Size) -> np.ndarray:
    color = convert_hsv(sampler.uniform(0.06, 0.11), sampler.uniform(0.2, 0.6), sampler.uniform(0.5, 0.9))
    image = generate_material(sampler, assets, size, color)
    center = size[0] // 2
    if sampler.sample_bool(0.7):  # The gap between the flaps, and tape over it.
        image[:, center] //= 2
        tape = image[:, center - size[0] // 10 - 1 : center + size[0] // 10 + 1]
        tape[:] = cv2.convertScaleAbs(tape, alpha=sampler.uniform(0.6, 1.25))
    for _ in range(sampler.randint(0, 2)):
        draw_text(sampler, image, (40, 35, 30), size[0] * sampler.uniform(0.2, 0.6))
    for _ in range(sampler.randint(0, 2)):
        draw_label(sampler, assets, image)
    return image


def _revolve_profile(radii: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the alpha and heights of a solid of revolution, from the relative radius of each row."""
    x, _ = drawing.create_grid((width, 1))
    alpha = (((radii[:, None] - abs(x)) * width / 2 + 0.5).clip(0, 1) * 255).astype(np.uint8)
    return alpha, np.sqrt((radii[:, None] ** 2 - x**2).clip(0)) * (width / 2)


def _tilt_solid(sampler: Sampler, assets: SceneAssets, surface: Surface, top_radius: float, tilt: float) -> Surface:
    """Bend the rows of a solid of revolution into arcs, and add its top face. `tilt` is the arcs' aspect ratio."""
    width, height = drawing.get_size(surface.alpha)
    margin = int(tilt * width / 2) + 1
    size = (width, height + 2 * margin)
    map_x, map_y = np.meshgrid(*(np.arange(length, dtype=np.float32) for length in size))
    map_y -= margin + margin * top_radius * np.sqrt((1 - drawing.create_grid(size)[0] ** 2).clip(0))
    albedo, heights = (
        cv2.remap(layer, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for layer in (surface.albedo, surface.heights)
    )
    alpha = cv2.remap(surface.alpha, map_x, map_y, cv2.INTER_LINEAR)
    top = drawing.create_mask(size)
    ellipse = ((width / 2, margin * (2 - top_radius)), (width * top_radius, 2 * margin * top_radius + 2), 0)
    cv2.ellipse(top, ellipse, 255, cv2.FILLED, cv2.LINE_AA)
    if tilt > 0.3 and sampler.sample_bool(0.5):
        drawing.paste(albedo, generate_artwork(sampler, assets, size), cv2.erode(top, np.ones((5, 5))), 0, 0)
    heights = np.where(top > 0, inflate_mask(top, 3), heights)
    return Surface(albedo, cv2.max(alpha, top), heights, surface.finish)
