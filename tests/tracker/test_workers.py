import subprocess
import sys

# Ray is started in a process of its own, since it changes the environment and cannot be unloaded.
REPLACED_MID_TASK = """
import asyncio, contextlib, pathlib, sys, time
from tunefarm_tracker.workers.pool import Workers

def slow_the_first_time(mark):
    if not mark.exists():
        mark.touch()
        time.sleep(600)
    return "ran again"

async def main(workers, mark):
    await workers.start()
    task = asyncio.create_task(workers.run_aside(slow_the_first_time, mark))
    while not mark.exists():
        await asyncio.sleep(0.1)
    await workers._replace(workers._remote)
    print(await asyncio.wait_for(task, 60))

with contextlib.closing(Workers()) as workers:
    asyncio.run(main(workers, pathlib.Path(sys.argv[1])))
"""


def test_a_task_runs_again_when_anothers_failure_has_its_ray_replaced(tmp_path):
    done = subprocess.run([sys.executable, "-c", REPLACED_MID_TASK, tmp_path / "mark"], capture_output=True, text=True)
    assert done.stdout == "ran again\n", done.stderr
