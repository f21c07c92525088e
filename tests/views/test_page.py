import re
import shutil
import signal
import socket
from urllib.parse import parse_qs, urlsplit

import pynvml
import pytest
from playwright.sync_api import expect, sync_playwright
from scenes import (
    MARKUP,
    UNSEEN_GPU,
    add_unusual_gpus,
    caught_failure,
    crowd_out,
    end,
    hold,
    job_record,
    leak_and_idler,
    raise_xids,
    serve_without_store,
    start_job,
    train,
)

from benchmarks.views import CHROMIUM_FLAGS
from gpumemd.cli.views.remote import as_data
from gpumemd.model import JobGpu, Owner
from gpumemd.units import GIB, MIB
from harness import TOKEN, pool, wait_for

pytestmark = [pytest.mark.chromium, pytest.mark.xdist_group("chromium")]

UNKNOWN = "\N{EN DASH}"
ANY = re.compile(".")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """It must raise no error, and try nothing that its content security policy forbids."""
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        yield page
    assert problems == []


def cells(page, text):
    return page.locator(":is(#processes, #incident, #job) tr:visible", has_text=text).locator("td")


def answer_with(page, records):
    for path, record in records.items():
        data = list(map(as_data, record)) if isinstance(record, list) else as_data(record)
        page.route(f"**/v1/{path}", lambda route, _, data=data: route.fulfill(json=data))


def share_of_bar(page, part):
    bar, piece = (page.locator(selector).bounding_box() for selector in (".bar", f".bar .{part}"))
    return pytest.approx(piece["width"] / bar["width"], abs=0.005)


def test_shows_the_ledger_of_a_gpu_its_process_and_its_pools(node, gpu, daemon, page):
    pid = train(node, gpu, daemon)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(daemon.url)

    expect(page.locator("#badges .chip")).to_have_text(["Simulated data", "Live"])
    figures = ["480.0 MiB", "20.0 GiB", "8.0 GiB", "2.0 GiB", "0 B", "49.5 GiB"]
    expect(page.locator(".ledger dd")).to_have_text(figures)
    assert [share_of_bar(page, part) for part in ("live", "cached", "other")] == [20 / 80, 8 / 80, 2 / 80]
    sizes = ["30.0 GiB", "20.0 GiB", "8.0 GiB", "2.0 GiB", "50.0 GiB"]
    expect(cells(page, "train.py")).to_have_text(
        ["train.py", str(pid), re.compile("Slurm job 7 · "), "0", *sizes, ANY, "40%", "0 s", "1.0 GiB"]
    )
    expect(page.locator("tbody", has_text="train.py").locator(".pool .text")).to_have_text(
        ["pytorch", "kv in pytorch"]
    )
    expect(cells(page, "trainer")).to_contain_text(["trainer", "host", UNKNOWN, "1.0 GiB", "2.0 GiB"])
    expect(page.locator(".summit")).to_have_text("peak 50.0 GiB")
    assert all(url.startswith(daemon.url) for url in requested)


def test_the_timeline_keeps_old_peaks_while_it_fetches_only_new_seconds(node, gpu, daemon, page):
    pid = train(node, gpu, daemon)
    queries = []
    page.on("request", lambda r: "v1/history" in r.url and queries.append(parse_qs(urlsplit(r.url).query)))
    page.goto(daemon.url)
    expect(page.locator(".summit")).to_have_text("peak 50.0 GiB")
    node.end_process(pid)
    gpu.hold(start_job(node, "next.py", 8), 10 * GIB)

    def until_the_peak_is_no_longer_sent(response):
        return "v1/history" in response.url and "train.py" not in response.text()

    for _ in range(2):  # The second shows that the first was drawn.
        page.wait_for_event("response", until_the_peak_is_no_longer_sent)
    expect(page.locator("figcaption bdi")).to_have_text(["train.py", "next.py"])
    expect(page.locator(".summit")).to_have_text("peak 50.0 GiB")
    assert queries[0] == {"seconds": ["300"], "pools": ["false"]}

    plot = page.locator(".plot")
    plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 50})
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile(r"next\.py\d+10\.0 GiB"))
    with page.expect_request(re.compile("seconds=900")):
        page.get_by_role("button", name="15 min").click()


def test_a_peak_of_one_second_survives_in_a_long_timeline(daemon, page):
    page.goto(daemon.url)
    peaks = page.evaluate("""async () => {
        const { Timeline } = await import("./static/timeline.js");
        return [0, 400, 401, 402, 899].map((at) => {
            const total = { start: 1000, bytes: Array(900).fill(1).with(at, 77) };
            const timeline = new Timeline();
            timeline.draw({ layers: [], total, first: 1000, last: 1899 });
            return timeline.element.querySelector(".summit").textContent;
        });
    }""")
    assert peaks == ["peak 77 B"] * 5


def test_sorts_filters_and_folds_many_processes(node, gpu, daemon, page):
    for i in range(1, 61):
        gpu.hold(start_job(node, f"rank-{i}.py", i), i * MIB)
    daemon.put("sizeless", pools=[pool("arena")])
    page.goto(daemon.url)
    names = page.locator("#processes .row td:first-child")
    expect(names).to_have_text([f"rank-{i}.py" for i in range(60, 10, -1)])
    expect(page.locator("figcaption bdi")).to_have_text([*(f"rank-{i}.py" for i in range(54, 61)), "53 more"])

    page.locator("#processes").get_by_role("button", name="Show all 61").click()
    page.get_by_role("button", name="Memory").click()
    expect(names).to_have_text([*(f"rank-{i}.py" for i in range(1, 61)), "sizeless"])
    for _ in range(2):
        page.get_by_role("button", name="Process").click()
    expect(names.first).to_have_text("sizeless")
    expect(names.nth(1)).to_have_text("rank-60.py")

    page.locator("#filter").fill("ARENA")
    expect(names).to_have_text(["sizeless"])


def test_a_refresh_keeps_focus_and_selected_text(node, gpu, daemon, page):
    pid = train(node, gpu, daemon)
    page.goto(daemon.url)
    page.get_by_role("button", name="Peak", exact=True).focus()
    cells(page, "train.py").nth(1).evaluate("cell => getSelection().selectAllChildren(cell)")
    gpu.hold(pid, 31 * GIB)
    expect(cells(page, "train.py").nth(4)).to_have_text("31.0 GiB")
    assert page.evaluate("getSelection().toString()") == str(pid)
    expect(page.get_by_role("button", name="Peak", exact=True)).to_be_focused()


def test_shows_what_is_not_known_as_a_dash(node, serve, page):
    add_unusual_gpus(node)
    daemon = serve()
    daemon.put("sidecar", pools=[pool("arena", UNSEEN_GPU, 2 * GIB, GIB)])
    page.goto(daemon.url)

    expect(page.locator(".mig")).to_contain_text(["0 B of 10.0 GiB", "6.0 GiB of 40.0 GiB"])
    expect(cells(page, "sliced.py").nth(3)).to_have_text("0:1")
    unified = page.locator(".gpu").nth(1)
    expect(unified.locator(".usage")).to_contain_text("5.0 GiB used of the host's")
    expect(unified.locator(".ledger dd")).to_have_text([*[UNKNOWN] * 3, "5.0 GiB", *[UNKNOWN] * 2])
    expect(unified.locator(".summit")).to_have_text("peak 5.0 GiB")
    expect(cells(page, "vague.py").nth(4)).to_have_text(UNKNOWN)
    expect(cells(page, "sidecar")).to_contain_text([UNSEEN_GPU[:12], UNKNOWN, "1.0 GiB", "1.0 GiB"])


def test_an_incident_has_its_own_link_timeline_and_table(node, gpu, daemon, page):
    incident = crowd_out(node, gpu, daemon)
    raise_xids(gpu, daemon, range(31, 36))
    page.goto(daemon.url)
    expect(page.locator("a.incident")).to_have_count(5)
    page.get_by_role("button", name="Show older ones").click()
    page.get_by_role("link", name=incident["verdict"]).click()
    assert page.url == f"{daemon.url}/#incident/{incident['id']}"

    page.reload()
    view = page.locator("#incident")
    expect(view.locator("h1")).to_have_text(incident["verdict"])
    expect(view.locator("header .chip")).to_have_text(
        ["Out of memory", "GPU 0", "A neighbour's memory", "Simulated"]
    )
    expect(view.locator(".summit")).to_have_text(["peak 79.0 GiB", "peak 19.0 GiB"])
    expect(view.locator("figcaption bdi")).to_have_text(["finetune.py", "sweep.py", "live", "cached"])
    expect(cells(page, "culprit")).to_contain_text(["sweep.py", "Slurm job 4243", "59.0 GiB", UNKNOWN])
    expect(cells(page, "failed")).to_contain_text(["finetune", "20.0 GiB", "18.0 GiB", "1.0 GiB"])
    view.get_by_role("button", name="Live").click()
    expect(view.locator(".row").first).to_contain_text("finetune")

    page.get_by_role("link", name="Incidents", exact=True).click()
    expect(page.locator("a.incident").first).to_be_in_viewport()
    page.get_by_role("link", name="Xid 35").click()
    expect(view.locator("h1")).to_contain_text("GPU 0 reported Xid 35")
    page.goto(f"{daemon.url}/#incident/ffffffff")
    expect(view).to_contain_text("there is no incident 'ffffffff'")


def test_names_stay_text_and_fit_a_phone(node, gpu, daemon, page):
    script = "<img src=x>" + "w" * 60
    crowd_out(node, gpu, daemon, script=script, name=MARKUP)
    daemon.put("hostile", pools=[pool(MARKUP)])
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(daemon.url)

    def check(view):
        expect(view.locator("figcaption").first).to_contain_text("<img src=x>")
        expect(view.locator("table").first).to_contain_text(MARKUP)
        assert view.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    check(page.locator("#overview"))
    page.get_by_role("link", name=MARKUP).click()
    check(page.locator("#incident"))


def test_follows_the_colour_scheme(daemon, page):
    page.goto(daemon.url)

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate(
            "['backgroundColor', 'color'].map(each => getComputedStyle(document.body)[each])"
        )
        return [sum(map(int, re.findall(r"\d+", colour))) > 3 * 128 for colour in colours]

    assert (brightness("light"), brightness("dark")) == ([True, False], [False, True])


def test_tells_of_each_thing_that_is_down(node, gpu, serve, scratch, page):
    daemon = serve_without_store(serve, scratch)
    page.goto(daemon.url)
    notices, lamp = page.get_by_role("status"), page.locator(".lamp")
    expect(notices).to_contain_text("The store is down")

    gpu.fail(pynvml.NVML_ERROR_GPU_IS_LOST)
    expect(lamp).to_have_text("GPU down")
    expect(page.locator(".gpu .notice")).to_contain_text("No figures")
    expect(page.locator(".ledger")).to_have_count(0)

    daemon.stop(signal.SIGKILL)
    expect(lamp).to_have_text("Unreachable")
    expect(notices).to_contain_text("These figures are from")
    expect(page.locator(".sampled").first).to_have_css("filter", "grayscale(1)")

    node.driver_fault = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    node.save()
    serve("--listen", daemon.url.removeprefix("http://"))
    expect(lamp).to_have_text("NVML down")
    expect(notices).not_to_contain_text("The store is down")
    expect(page.locator(".gpu")).to_have_count(0)


def test_tells_when_the_last_sample_is_old(daemon, page):
    snapshot = daemon.get("/v1/snapshot", rows=True)
    snapshot["sampled_at"] = snapshot["time"] - 9
    page.route("**/v1/snapshot*", lambda route: route.fulfill(json=snapshot))
    page.goto(daemon.url)
    expect(page.locator(".lamp")).to_have_text("Stale")
    expect(page.get_by_role("status")).to_have_text("The last sample is 9 s old.")


def test_works_under_a_prefix(daemon, page):
    def forward(route):
        _, prefix, path = route.request.url.partition("/node7/")
        answer = daemon.http.get(f"/{path}" if prefix else "/nowhere")
        route.fulfill(
            status=answer.status_code, content_type=answer.headers["content-type"], body=answer.content
        )

    page.route("**/*", forward)
    page.goto(f"{daemon.url}/node7/")
    expect(page.locator(".plot")).to_have_css("height", "104px")


def test_takes_the_token_as_a_password(gpu, serve, page):
    daemon = serve("--token-for-reads")
    page.goto(daemon.url.replace("://", f"://anyone:{TOKEN}@"))
    expect(page.locator(".plot")).to_be_visible()
    assert TOKEN not in page.evaluate("[...document.links].map(link => link.href).join()")

    page.route("**/v1/*", lambda route: route.fulfill(status=401, json={}))
    expect(page.locator(".lamp")).to_have_text("Token refused")


def test_shows_ranks_problems_advice_and_a_caught_failure(daemon, page):
    snapshot, incident = caught_failure()
    answer_with(page, {"snapshot?*": snapshot, "incidents?*": [incident], "incidents/*": incident})
    page.goto(daemon.url)
    expect(page.locator(".gpu .chip")).to_have_text(["5 caught OOMs"])
    expect(cells(page, "train.py").first).to_have_text("train.py rank 0, worker")
    expect(page.locator(".problem")).to_have_text("Reports a problem: the jax adapter failed")
    expect(page.locator("a.incident .advice")).to_have_text(incident.advice)
    assert page.locator(".chip.bad").count() == 0

    page.locator("a.incident").click()
    view = page.locator("#incident")
    expect(view.locator(".chip")).to_have_text(
        ["Caught OOM", "GPU 0", "A leak", "5 times", "caught it", "same job"]
    )
    expect(view.locator(".facts")).to_contain_text(re.compile("went on.*MIG-1"))
    assert page.locator(".chip.bad").count() == 0


def test_the_filter_matches_users_clients_and_gpus(node, gpu, serve, page):
    first = node.start_process("one", uid=4321, cgroup=node.start_pod("ml", "p", "main"))
    gpu.hold(first, 2 * GIB)
    node.add_gpu().hold(node.start_process("two"), GIB)
    daemon = serve()
    daemon.put("trainer", pid=first, pools=[pool(gpu=gpu.uuid)])
    page.goto(daemon.url)
    for words, name in {
        "4321": "one",
        "GPU 1": "two",
        "trainer gpu0": "one",
        node.gpus[1].uuid: "two",
    }.items():
        page.locator("#filter").fill(words)
        expect(page.locator("#processes .row td:first-child")).to_have_text([name])


def test_the_readout_snaps_to_a_peak_names_who_rose_and_follows_keys(daemon, page):
    page.goto(daemon.url)
    page.evaluate("""async () => {
        const { Timeline } = await import("./static/timeline.js");
        const { stackOf } = await import("./static/stack.js");
        const flat = (size) => Array(300).fill(size);
        const process = (name, pid, bytes) => ({ kind: "process", name, pid, start: 1000, bytes });
        const stack = stackOf([
            { kind: "gpu", start: 1000, bytes: flat(800).with(150, 840).fill(null, 0, 30) },
            ...[1, 2, 3, 4, 5, 6, 7].map((pid) => process("big", pid, flat(100))),
            process("largest", 8, flat(60)), process("riser", 9, flat(1).with(150, 41)),
            process("x", 10, flat(2)),
        ]);
        const timeline = new Timeline();
        timeline.element.id = "made";
        document.body.prepend(timeline.element);
        window.drawUntil = (last) => timeline.draw({ ...stack, first: last - 299, last });
        drawUntil(1299);
    }""")
    plot, readout = page.locator("#made .plot"), page.locator("#made [role=tooltip]")
    plot.hover(position={"x": plot.bounding_box()["width"] / 2 - 3, "y": 50})
    at_the_peak = re.compile("used840 Blargest860 Briser941 B1 more2 B")
    expect(readout).to_contain_text(at_the_peak)
    page.evaluate("drawUntil(1320)")
    expect(readout).to_contain_text(at_the_peak)
    expect(page.locator("#made figcaption")).to_contain_text("no figures")

    page.mouse.move(0, 600)
    expect(readout).to_have_count(0)
    page.locator("#made").focus()
    expect(readout).to_contain_text(at_the_peak)
    page.keyboard.press("ArrowLeft")
    expect(readout).to_contain_text("used800 B")


def test_the_list_of_incidents_keeps_the_readers_place(gpu, daemon, page):
    raise_xids(gpu, daemon, range(31, 35))
    page.set_viewport_size({"width": 1000, "height": 300})
    page.goto(f"{daemon.url}/#incidents")
    link = page.get_by_role("link", name="Xid 33")
    expect(link).to_be_in_viewport()
    link.focus()
    raise_xids(gpu, daemon, [35])
    expect(page.locator("a.incident")).to_have_count(5)
    expect(link).to_be_focused()

    page.evaluate("scrollBy({ top: 50, behavior: 'instant' })")
    place = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("#incident h1")).to_contain_text("Xid 33")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == place


def test_the_badge_tells_when_a_part_cannot_be_fetched(daemon, page):
    page.route("**/v1/history*", lambda route: route.fulfill(status=500))
    page.route("**/v1/incidents/*", lambda route: route.abort())
    page.goto(daemon.url)
    expect(page.locator(".lamp")).to_have_text("Partly stale")
    expect(page.get_by_role("status")).to_contain_text("The timelines cannot be updated")
    page.unroute("**/v1/history*")
    expect(page.locator(".lamp")).to_have_text("Live")
    page.goto(f"{daemon.url}/#incident/0badf00d")
    expect(page.locator("#incident")).to_contain_text("Cannot show it: no answer")


@pytest.mark.parametrize(("width", "column"), [(390, "Memory"), (1280, "Host RSS")])
def test_long_names_push_no_figures_out_of_view(width, column, node, gpu, daemon, page):
    gpu.hold(node.start_process("python", "w" * 60 + ".py", cgroup=node.start_pod("ml", "p" * 60, "c")), GIB)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(daemon.url)
    expect(page.locator("#processes .row")).to_have_count(1)
    box = page.get_by_role("button", name=column).bounding_box()
    assert box["x"] + box["width"] < width


def test_shows_growth_and_idle_time_and_sorts_by_them_from_the_keyboard(daemon, page):
    answer_with(page, {"snapshot?*": leak_and_idler()})
    page.goto(daemon.url)
    expect(page.locator(".gpu .chip", has_text="full")).to_have_text("full in 12 min")
    expect(page.locator("#processes .warn")).to_have_text(
        ["2 h 5 min", "+1.0 GiB/minfull in 24 min", "+2.0 GiB/minfull in 12 min"]
    )
    names = page.locator("#processes .row td:first-child")
    page.get_by_role("button", name="Idle").press("Enter")
    expect(names).to_have_text(["notebook", "pausing", "leak.py", "drip.py", "unknown"])
    page.keyboard.press("Space")
    expect(names).to_have_text(["leak.py", "drip.py", "pausing", "notebook", "unknown"])
    page.get_by_role("button", name="Growth").press("Enter")
    expect(names).to_have_text(["leak.py", "drip.py", "notebook", "pausing", "unknown"])


def test_a_row_keeps_the_focus_when_a_refresh_moves_it(node, gpu, daemon, page):
    small = hold(daemon, gpu, start_job(node, "small.py", 1), 1)
    hold(daemon, gpu, start_job(node, "large.py", 2), 2)
    page.goto(daemon.url)
    links = page.locator("#processes a")
    expect(links).to_have_text(["large.py", "small.py"])
    links.last.focus()
    gpu.hold(small, 3 * GIB)
    expect(links).to_have_text(["small.py", "large.py"])
    expect(links.first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#job h1")).to_have_text("small.py")


def test_lists_jobs_and_shows_what_one_needed(node, gpu, daemon, page):
    record = end(node, daemon, train(node, gpu, daemon))
    hold(daemon, gpu, node.start_process("python", "<img src=x>.py", uid=4321), 1)
    page.goto(f"{daemon.url}/#jobs")
    expect(page.locator("#name")).to_have_text(socket.gethostname())
    links = page.locator("#jobs a")
    expect(links).to_have_text(["<img src=x>.py", "train.py"])
    expect(links.last).to_be_in_viewport()
    page.get_by_role("button", name="GPU peak").click()
    expect(links).to_have_text(["train.py", "<img src=x>.py"])
    page.locator("#job-filter").fill("4321 gpu 0")
    expect(links).to_have_text(["<img src=x>.py"])
    page.locator("#job-filter").clear()
    page.locator("#job-states").get_by_text("Ended").click()
    expect(links).to_have_text(["train.py"])

    links.click()
    expect(page.locator("#job .summary")).to_have_text(record["summary"])
    expect(cells(page, "GPU 0")).to_contain_text(["22.0 GiB", "20.0 GiB", "50.0 GiB", "79.5 GiB"])
    page.go_back()
    expect(links).to_be_focused()
    page.goto(f"{daemon.url}/#job/8")
    expect(page.locator("#job")).to_contain_text("there is no job '8'")
    expect(page.locator("#job table").first).to_be_hidden()


def test_a_job_that_caught_its_failures_does_not_look_like_a_crash(daemon, page):
    _, incident = caught_failure()
    job = job_record(
        ending="completed", incidents=(incident.id,), gpus=(JobGpu(gpu=1, held_seconds=9, used=False),),
        peak_host_bytes=GIB, host_limit_bytes=8 * GIB, unwatched_seconds=90,
    )  # fmt: skip
    answer_with(page, {"jobs/*": job, "incidents?*": [incident]})
    page.goto(f"{daemon.url}/#job/7")
    expect(page.locator("#job .chip")).to_contain_text(["Completed", "never used", "Caught OOM"])
    expect(page.locator(".figures")).to_contain_text(re.compile("limit of 8.0 GiB.*1 h1 min 30 s unwatched"))
    assert page.locator(".chip.bad").count() == 0


def test_the_filter_finds_a_job_that_is_older_than_those_listed(daemon, page):
    old = job_record(id="old", name="old.py", owner=Owner(slurm_job="4242"))
    answer_with(page, {"jobs?*": [job_record(id=f"a{i}") for i in range(200)], "jobs?job=4242*": [old]})
    page.goto(daemon.url)
    expect(page.locator("#jobs .note")).to_contain_text("latest 200")
    page.locator("#job-filter").fill("4242")
    expect(page.locator("#jobs a")).to_have_text(["old.py"])


@pytest.mark.parametrize("token", [TOKEN, "wrong"])
def test_explains_an_incident_and_names_its_holders_only_for_the_token(gpu, daemon, browser, token):
    holder = {"name": MARKUP, "kind": "list", "size_bytes": 3 * GIB, "items": 7}
    roles = {"parameters_bytes": GIB, "other_tensors_bytes": 3 * GIB}
    explanation = {"phase": "backward", "roles": roles, "private": {"holders": [holder]}}
    daemon.put("trainer", ooms=[{"gpu": gpu.uuid, "explanation": explanation}])
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    with browser.new_page(http_credentials={"username": "", "password": token}) as page:
        page.goto(f"{daemon.url}/#incident/{incident['id']}")
        card = page.locator(".explanation")
        expect(card).to_contain_text("trainer ran out of memory on GPU 0 in the backward pass.")
        expect(card.locator(".facts div")).to_have_text(["parameters1.0 GiB", "other tensors3.0 GiB"])
        assert card.locator(".rows").count() == 0
        with page.expect_response("**private=true") as answer:
            card.get_by_role("button").click()
        if token == TOKEN:
            expect(card.locator(".rows dd")).to_have_text([f"{MARKUP}, a list of 7 items"])
        else:
            assert (answer.value.status, card.locator(".rows").count()) == (401, 0)
