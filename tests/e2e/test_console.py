"""End-to-end tests of the console, with Chromium, a daemon process and ZeroMQ cameras."""

import shutil
import signal
from contextlib import ExitStack

import cv2
import numpy as np
import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from fewsight.demo.synthetic_images import render_object
from fewsight.imaging.io import write_image
from fewsight.server.subprocess import start_daemon
from tests.helpers.console import create_scene_renderer, launch_chromium, stream_frames

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
expect.set_options(timeout=20_000)

TOKEN = "a-token-for-the-console"
MARKUP_LABEL = '<img src=x onerror=alert(1)> & "it\'s" 100% #1? +' + "w" * 60
MARKUP_CAMERA_NAME = "../<script>alert(2)</script>?a=%2F&b#+" + "w" * 60
MOBILE_VIEWPORT = {"width": 360, "height": 740}
MAX_TAB_PRESSES = 80


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page whose `errors` lists script errors, Content Security Policy violations, failed loads and alerts."""
    with browser.new_context(viewport={"width": 1200, "height": 900}, has_touch=True) as context:
        page = context.new_page()
        page.errors, page.requested_urls = [], []
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("dialog", lambda dialog: (page.errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: page.requested_urls.append(request.url))
        yield page


class StaticScene:
    """A frame source that shows one stationary object until `set_object` replaces it."""

    def __init__(self, label):
        self._rng = np.random.default_rng(3)
        self.set_object(label)

    def set_object(self, label):
        self._render_frame = create_scene_renderer([label], self._rng)

    def __call__(self):
        return self._render_frame()


def get_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def navigate_to(page, page_title):
    page.get_by_role("navigation").get_by_role("link", name=page_title).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(page_title)


def focus_with_keyboard(page, target):
    """Press Tab until `target` has focus, and fail if it is not reachable."""
    expect(target).to_be_visible()
    for _ in range(MAX_TAB_PRESSES):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"{target} did not get focus within {MAX_TAB_PRESSES} Tab presses")


def activate_with_keyboard(page, target):
    focus_with_keyboard(page, target)
    page.keyboard.press("Enter")


def type_fields(page, first_text, *next_texts):
    """Type into consecutive controls, with Tab between them. An empty string skips a control."""
    page.keyboard.type(first_text)
    for text in next_texts:
        page.keyboard.press("Tab")
        page.keyboard.type(text)


def drag_with_touch(page, start_point, end_point):
    cdp_session = page.context.new_cdp_session(page)
    for event_type, points in (("touchStart", [start_point]), ("touchMove", [end_point]), ("touchEnd", [])):
        touch_points = [{"x": x, "y": y} for x, y in points]
        cdp_session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})


def drop_files(target, paths):
    files = [[path.name, list(path.read_bytes())] for path in paths]
    target.evaluate(
        """(target, files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, bytes] of files)
                dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type: "image/jpeg"}));
            target.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
        }""",
        files,
    )


def write_images(label, image_count, directory, rng):
    paths = [directory / f"{label}-{index}.jpg" for index in range(image_count)]
    for path in paths:
        write_image(path, render_object(label, rng, (160, 120)))
    return paths


def get_status(page, daemon):
    return page.request.get(f"{daemon.url}/api/status").json()


def wait_for_previews(page, request_count=2):
    for _ in range(request_count):
        page.wait_for_event("requestfinished", lambda request: "/api/views" in request.url)


def test_enrollment_from_empty_gallery_recognizes_live_and_unknown_objects(page, tmp_path):
    scene, dialog = StaticScene("gear"), page.get_by_role("dialog")
    box = page.get_by_role("article", name="bench").locator(".box")
    with start_daemon("--gallery", tmp_path) as daemon, ExitStack() as stack:
        page.goto(daemon.url)
        expect(page.locator(".command code")).to_have_text(
            f"fewsight publish 0 --camera webcam --to {daemon.live_endpoint}"
        )
        expect(page.locator(".onboarding")).to_be_visible()
        stack.enter_context(stream_frames(daemon.live_endpoint, {"bench": scene}))

        for label in ("gear", "chip"):
            scene.set_object(label)
            wait_for_previews(page, 3)
            box.click()
            dialog.get_by_label("Class name").fill(label)
            for capture_count in (2, 3):
                scene.set_object(label)
                wait_for_previews(page, 3)
                get_button(dialog, "Capture another image").click()
                expect(dialog.get_by_role("img", name="Captured image")).to_have_count(capture_count)
            get_button(dialog, "Add 3 images").click()
            expect(dialog).to_have_count(0)
            expect(box).to_have_text(label)
            assert len(list((tmp_path / label).iterdir())) == 3
        expect(page.locator(".onboarding")).to_be_hidden()

        navigate_to(page, "Unknowns")
        # Both objects were unknown before their enrollment.
        for group_count in range(get_status(page, daemon)["unknown_groups"], 0, -1):
            expect(get_button(page, "Dismiss")).to_have_count(group_count)
            get_button(page, "Dismiss").first.click()
        expect(page.locator("#unknowns-count")).to_be_hidden()
        navigate_to(page, "Live")
        scene.set_object("star")
        expect(box).to_have_attribute("data-kind", "unknown")
        wait_for_previews(page, 4)
        scene.set_object("gear")
        expect(page.locator("#unknowns-count")).to_have_text("1")
        navigate_to(page, "Unknowns")
        get_button(page, "Enroll").click()
        dialog.get_by_label("Class name").fill("star")
        page.keyboard.press("Enter")
        expect(page.get_by_text("No unknown objects")).to_be_visible()

        navigate_to(page, "Live")
        scene.set_object("star")
        expect(box).to_have_text("star")
        navigate_to(page, "Events")
        latest_event = page.locator(".event").first
        expect(latest_event.locator(".tag")).to_have_text("star")
        expect(latest_event.get_by_role("link").first).to_contain_text("star")
        expect(latest_event.get_by_role("img", name="Object crop")).not_to_have_js_property("naturalWidth", 0)
        event_id = page.request.get(f"{daemon.url}/api/events").json()[0]["id"]
        page.request.put(f"{daemon.url}/api/events/{event_id}/correction", data={"label": "gear", "enroll": False})
        expect(page.locator(".event").filter(has_text="Reviewed as gear")).to_have_count(1)
        assert page.errors == []


def test_gallery_page_upload_rename_remove_and_restore_update_directory(page, mutable_gallery, tmp_path, rng):
    dialog, notification = page.get_by_role("dialog"), page.locator(".notification")
    tile_labels = page.locator(".tile strong")
    corrupt_path = tmp_path / "corrupt.jpg"
    corrupt_path.write_bytes(b"not an image")
    with start_daemon("--gallery", mutable_gallery) as daemon:
        page.goto(f"{daemon.url}/#/gallery")
        drop_files(page.locator(".drop-zone"), [*write_images("star", 17, tmp_path, rng), corrupt_path])
        dialog.get_by_label("Class name").fill("star")
        page.keyboard.press("Enter")
        expect(notification).to_contain_text("Added 17 images to “star”. Skipped: corrupt.jpg")
        assert len(list((mutable_gallery / "star").iterdir())) == 17
        assert sum(url.endswith("/star/photos") for url in page.requested_urls) > 1

        drop_files(page.get_by_role("link", name="die 3 images"), write_images("chip", 1, tmp_path, rng))
        expect(page.locator(".warnings")).to_contain_text("die/photo-")
        page.get_by_label("Search classes").fill("GE")
        expect(tile_labels).to_have_text(["gear"])

        activate_with_keyboard(page, page.get_by_role("link", name="gear 3 images"))
        activate_with_keyboard(page, get_button(page, "Rename"))
        page.keyboard.type("bolt\n")
        expect(dialog.get_by_role("alert")).to_have_text("there is already a class named bolt")
        dialog.get_by_label("New name").fill("cog")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("cog")

        activate_with_keyboard(page, get_button(page, "Remove cog/0.jpg"))
        expect(get_button(page, "Remove cog/1.jpg")).to_be_focused()
        assert not (mutable_gallery / "cog" / "0.jpg").exists()
        activate_with_keyboard(page, get_button(notification, "Undo"))
        expect(page.locator(".removable-image")).to_have_count(3)
        with page.expect_file_chooser() as file_chooser:
            activate_with_keyboard(page, get_button(page, "Choose images"))
        file_chooser.value.set_files(write_images("gear", 1, tmp_path, rng))
        expect(page.locator(".removable-image")).to_have_count(4)

        activate_with_keyboard(page, get_button(page, "Remove class"))
        expect(tile_labels).to_have_text(["bolt", "chip", "die", "star"])
        activate_with_keyboard(page, page.get_by_text("Trash (1)"))
        activate_with_keyboard(page, get_button(page, "Restore cog"))
        expect(tile_labels).to_have_text(["bolt", "chip", "cog", "die", "star"])
        assert len(list((mutable_gallery / "cog").iterdir())) == 4


def test_settings_edited_regions_rules_and_miss_cost_are_applied(page, mutable_gallery, rng):
    mask = [[330, 10], [630, 10], [630, 230], [330, 230]]
    scene = create_scene_renderer(["gear", "die", "chip", "bolt"], rng)
    with start_daemon("--gallery", mutable_gallery) as daemon, stream_frames(daemon.live_endpoint, {"shelf": scene}):
        page.request.patch(f"{daemon.url}/api/cameras?camera=shelf", data={"regions": {"masked": {"mask": mask}}})
        page.goto(daemon.url)
        activate_with_keyboard(page, page.get_by_role("link", name="Settings of shelf"))
        expect(page.locator(".region-overlay .box")).to_have_count(1)
        bounds = page.locator(".region-overlay").bounding_box()
        page.mouse.move(bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
        page.mouse.down()
        page.mouse.move(bounds["x"] - 5, bounds["y"] - 5, steps=3)
        page.mouse.up()

        activate_with_keyboard(page, get_button(page, "Add a region"))
        type_fields(page, "typed", "", "0", "240", "320", "480")
        focus_with_keyboard(page, page.get_by_role("radio", name="Any class"))
        page.keyboard.press("ArrowDown")
        type_fields(page, "", "gear\ndie\n")
        activate_with_keyboard(page, get_button(page, "Add a size limit"))
        type_fields(page, "die", "", "10", "50\n")

        boxes = page.get_by_role("article", name="shelf").locator(".box")
        for caption in ("region 1: gear", "typed: chip, not expected", "masked: die, too large"):
            expect(boxes.get_by_text(caption, exact=True)).to_be_visible()
        (camera,) = get_status(page, daemon)["cameras"]
        assert camera["regions"]["masked"]["mask"] == mask
        assert camera["regions"]["region 1"]["box"] == pytest.approx([0, 0, 320, 240], abs=1)
        assert camera["regions"]["typed"]["box"] == [0, 240, 320, 480]
        assert (camera["expect"], camera["size_limits"]) == (["gear", "die"], {"die": [10, 50]})

        gear_box = boxes.filter(has_text="gear")
        activate_with_keyboard(page, gear_box)
        expect(page.get_by_label("Class name")).to_be_focused()
        page.keyboard.press("Escape")
        wait_for_previews(page)
        expect(gear_box).to_be_focused()

        activate_with_keyboard(page, boxes.filter(has_text="chip"))
        page.get_by_role("radio", name="Empty scene").check()
        activate_with_keyboard(page, get_button(page, "Add 1 image"))
        expect(boxes).to_have_count(2)
        (crop_path,) = (mutable_gallery / "_empty").iterdir()
        assert cv2.imread(crop_path).shape == (240, 320, 3)

        focus_with_keyboard(page, page.get_by_role("slider"))
        with page.expect_response(lambda response: response.request.post_data == '{"miss_cost":5}'):
            for _ in range(3):
                page.keyboard.press("ArrowRight")
        expect(page.get_by_text("costs as much as 5 false unknowns")).to_be_visible()
        assert get_status(page, daemon)["miss_cost"] == 5
        page.request.patch(f"{daemon.url}/api/cameras?camera=shelf", data={"miss_cost": 0.5})
        expect(page.get_by_text("Cameras with their own miss cost: shelf (0.5).")).to_be_visible()

        page.get_by_role("link", name="Settings of shelf").click()
        page.get_by_role("radio", name="Objects Recommended for conveyors").check()
        get_button(page, "Save").click()
        expect(page.get_by_text("Saved the settings of “shelf”.").last).to_be_visible()
        expect(page.get_by_role("article", name="shelf")).to_be_visible()
        assert get_status(page, daemon)["cameras"][0]["find"] == "objects"
        assert page.errors == []


def test_console_on_mobile_escapes_names_and_stops_polling_when_hidden(page, mutable_gallery):
    (mutable_gallery / "gear").rename(mutable_gallery / MARKUP_LABEL)
    scene = StaticScene("star")

    def assert_rendered_as_text(text):
        expect(page.locator("main").get_by_text(text).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= MOBILE_VIEWPORT["width"]
        assert page.locator("body script, img[src=x]").count() == 0

    with (
        start_daemon("--gallery", mutable_gallery) as daemon,
        stream_frames(daemon.live_endpoint, {MARKUP_CAMERA_NAME: scene}),
    ):
        page.set_viewport_size(MOBILE_VIEWPORT)
        page.goto(daemon.url)
        assert_rendered_as_text(MARKUP_CAMERA_NAME)
        wait_for_previews(page, 3)
        scene.set_object("gear")
        assert_rendered_as_text(MARKUP_LABEL)
        page.locator(".box").tap()
        get_button(page, "Add 1 image").tap()
        expect(page.locator(".notification")).to_contain_text(MARKUP_LABEL)
        assert len(list((mutable_gallery / MARKUP_LABEL).iterdir())) == 4

        page.get_by_role("link", name="Settings of").tap()
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP_CAMERA_NAME)
        assert_rendered_as_text(f"Current sizes: {MARKUP_LABEL}")
        page.get_by_role("radio", name="Regions").check()
        page.locator(".region-overlay").scroll_into_view_if_needed()
        x, y, width, height = page.locator(".region-overlay").bounding_box().values()
        drag_with_touch(page, (x + width / 4, y + height / 4), (x + width * 0.75, y + height * 0.75))
        page.get_by_label("Region name").fill(MARKUP_CAMERA_NAME)
        get_button(page, "Save").tap()
        assert_rendered_as_text(f"{MARKUP_CAMERA_NAME}: ")
        (camera,) = get_status(page, daemon)["cameras"]
        assert camera["regions"][MARKUP_CAMERA_NAME]["box"] == pytest.approx([160, 120, 480, 360], abs=3)
        for page_title, text in (("Unknowns", MARKUP_CAMERA_NAME), ("Events", MARKUP_LABEL), ("Gallery", MARKUP_LABEL)):
            navigate_to(page, page_title)
            assert_rendered_as_text(text)
        page.locator(".tile", has_text=MARKUP_LABEL).tap()
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP_LABEL)
        assert_rendered_as_text("4 images")

        navigate_to(page, "Unknowns")
        get_button(page, "Reject").first.tap()
        expect(page.locator(".notification")).to_contain_text("Rejected objects")
        assert any((mutable_gallery / "_unknown").iterdir())

        navigate_to(page, "Live")
        page.evaluate("performance.clearResourceTimings()")
        wait_for_previews(page)
        # A headless tab is always visible, so the script overrides `document.hidden`.
        set_hidden_script = """value => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
            return performance.now();
        }"""
        hidden_time = page.evaluate(set_hidden_script, True)
        page.wait_for_timeout(2000)
        request_times = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.startTime)")
        assert max(request_times) <= hidden_time
        page.evaluate(set_hidden_script, False)
        wait_for_previews(page)

        assert [url for url in page.requested_urls if not url.startswith(f"{daemon.url}/")] == []
        assert page.errors == []


def test_console_with_token_signs_in_and_recovers_from_unresponsive_daemon(page, gallery):
    with (
        start_daemon("--gallery", gallery, env={"FEWSIGHT_TOKEN": TOKEN}) as daemon,
        stream_frames(daemon.live_endpoint, {"bench": StaticScene("die")}),
    ):
        page.goto(daemon.url)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator(".form-error")).to_have_text("Invalid token.")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator(".box")).to_have_text("die")
        page.reload()
        expect(page.locator(".box")).to_be_visible()
        assert not any(TOKEN in url for url in page.requested_urls)

        daemon.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#error-banner")).to_contain_text("not responding")
            expect(page.locator(".box")).to_be_hidden()
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        expect(page.locator("#error-banner")).to_be_hidden()
        expect(page.locator(".box")).to_be_visible()
