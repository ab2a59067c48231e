"""hipify's last result is kept, and serves only the very same sources."""

import pytest

from tests.support.world import APEX_FILES


@pytest.mark.slow
def test_hipify_runs_again_only_for_other_sources_and_gives_the_same_wheel_either_way(world, call):
    def ran_hipify(*flags):
        call("build", *flags)
        return "run_hipify.py" in (world.result() / "logs" / "hipify.log").read_text()

    world.env["APEX_WHEELS_CACHE"] = str(cache := world.root / "cache")
    assert ran_hipify()
    first, detail = world.wheel().read_bytes(), world.manifest()["stages"]["hipify"]["detail"]
    assert not ran_hipify("--force")
    assert (world.wheel().read_bytes(), world.manifest()["stages"]["hipify"]["detail"]) == (first, detail)
    world.push({"apex/more.py": ""})
    assert ran_hipify()  # a source may include a file of any name
    world.push({"csrc/shim.h": APEX_FILES["csrc/shim.h"] + "int more;\n"})
    assert ran_hipify()
    for kept in cache.glob("hipified/" + "?" * 16):
        kept.write_text('{"of": ')
    assert ran_hipify("--force")
