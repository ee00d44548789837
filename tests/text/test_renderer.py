import asyncio
import signal
import subprocess
import sys
import time

import psutil
import pytest
import uvloop

from layershift.core.errors import EngineError, UnavailableError
from layershift.text import renderer as renderer_module
from layershift.text.renderer import Renderer, TemplateError

FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
async def renderer():
    renderer = Renderer()
    await renderer.render("", None)
    yield renderer
    await renderer.close()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ items.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ lipsum.__globals__.keys() }}", "unsafe"),
        ("{{ (cycler | attr('__init__')).__globals__ }}", "unsafe"),
        ("{{ ('{0.__class__.__mro__}' | attr('format'))(items) }}", "unsafe"),
        ("{{ ('a' * (items | length + 2**31)) | length }}", "MiB of memory"),
        ("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "wrote more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
async def test_a_template_cannot_overstep(renderer, source, complaint):
    with pytest.raises(TemplateError, match=complaint):
        await renderer.render(source, {"items": []})
    assert await renderer.render("next", {}) == "next"


async def test_an_endless_template_is_killed_and_the_next_one_runs(renderer, monkeypatch):
    first = renderer._helper.process
    with monkeypatch.context() as patch, pytest.raises(TemplateError, match="ran for over"):
        patch.setattr(renderer_module, "RENDER_SECONDS", 0.1)
        await renderer.render(FOREVER, {})
    assert first.returncode == -signal.SIGKILL
    assert await renderer.render("next", {}) == "next"


async def test_a_helper_that_died_idle_is_replaced(renderer):
    renderer._helper.process.kill()
    renderer._helper.process.wait()
    assert await renderer.render("next", {}) == "next"


async def test_ctrl_c_does_not_end_the_helper(renderer):
    process = renderer._helper.process
    process.send_signal(signal.SIGINT)
    assert await renderer.render("next", {}) == "next"
    assert process.poll() is None


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_answers_reach_their_callers_while_others_cancel(new_loop):
    async def crowd():
        renderer = Renderer()
        jobs = [renderer.render("{{ n }}", {"n": str(n) * 50_000}) for n in range(40)]
        tasks = [asyncio.create_task(job) for job in jobs]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        answers = await asyncio.gather(*tasks[1::2])
        await renderer.close()
        return answers

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(crowd()) == [str(n) * 50_000 for n in range(1, 40, 2)]


async def test_closing_ends_the_helper_and_every_waiting_call(renderer):
    process = renderer._helper.process
    calls = asyncio.gather(*(renderer.render(FOREVER, {}) for _ in "abc"), return_exceptions=True)
    await asyncio.sleep(0)
    await renderer.close()
    assert [type(error) for error in await calls] == [UnavailableError] * 3
    assert process.poll() is not None
    with pytest.raises(EngineError, match="closed"):
        await renderer.render("", {})


@pytest.mark.timeout(60)
@pytest.mark.parametrize("source", ["", FOREVER], ids=["idle", "busy"])
def test_the_helper_dies_with_its_parent(source):
    program = f"""
import asyncio, os
from layershift.text import renderer as module
async def main():
    module.RENDER_SECONDS = 600
    renderer = module.Renderer()
    await renderer.render("", None)
    print(renderer._helper.process.pid, flush=True)
    await asyncio.wait([asyncio.create_task(renderer.render({source!r}, {{}}))], timeout=0.1)
    os._exit(0)
asyncio.run(main())
"""
    pid = int(subprocess.check_output([sys.executable, "-c", program]))
    with pytest.raises(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        raise psutil.ZombieProcess(pid)  # ended, in a container where nothing reaps orphans
