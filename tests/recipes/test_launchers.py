"""Jobs of two nodes, each a launcher of its own on the loopback address."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest

from tests.ranks import free_port
from tests.recipes.commands import BIN, ENVIRONMENT, losses, run, train_in_rank
from tests.support import ROOT

pytestmark = pytest.mark.slow

TIMEOUT = 200
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
# Stand-ins for Slurm: two nodes, whose first is this machine.
SCONTROL = "#!/bin/sh\necho 127.0.0.1; echo second-node\n"
SRUN = '#!/bin/sh\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'


@contextlib.contextmanager
def two_nodes(logs, *command):
    job = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"}
    job = {**ENVIRONMENT, **job, "MASTER_PORT": str(free_port()), "PATH": PATH}
    nodes = []
    try:
        for number in range(2):
            with (logs / f"node-{number}.log").open("w") as log:
                options = {"env": {**job, "NODE_RANK": str(number)}, "stdout": log, "stderr": log}
                nodes.append(psutil.Popen(list(map(str, command)), cwd=logs, **options))
        yield nodes
    finally:
        for node in nodes:
            kill(node)
        print(*(log.read_text() for log in sorted(logs.glob("node-*.log"))))


def kill(node):
    if node.poll() is None:
        for process in (*node.children(recursive=True), node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()


def freeze_inside_a_save(nodes, checkpoints):
    """Stop the second node's rank while a save, not the first, is half written. Gives its step."""

    def half_written():
        for folder in checkpoints.glob("partial-*"):
            with contextlib.suppress(FileNotFoundError):
                names = os.listdir(folder)
                if names and ".metadata" not in names and folder.name != "partial-2":
                    return int(folder.name.removeprefix("partial-"))

    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline and all(node.poll() is None for node in nodes):
        if half_written():
            (rank,) = nodes[1].children()
            rank.suspend()
            time.sleep(0.5)  # the first rank gets as far as it can alone
            if step := half_written():
                return step
            rank.resume()
        time.sleep(0.005)
    pytest.fail("the job reached no second save")


@pytest.mark.exhaustive
def test_a_job_killed_while_saving_resumes_to_the_same_losses(ranks, tmp_path, short):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    common = ("--config", ROOT / "configs/fsdp2_adamw8bit.yaml", *short)
    first = (*common, "--output", killed, "--steps", 1000, "--save-every", 2)
    with two_nodes(tmp_path, ROOT / "launch/torchrun.sh", *first) as nodes:
        step = freeze_inside_a_save(nodes, killed / "checkpoints")
        kill(nodes[1])
        assert nodes[0].wait(TIMEOUT) != 0
    assert (killed / f"checkpoints/partial-{step}").is_dir()
    assert losses(killed)[-1][0] == step

    for name, script in (("scontrol", SCONTROL), ("srun", SRUN)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "nodes", "JOB_NUM_NODES": "2", "JOB_ID": "1", "SUBMIT_DIR": str(ROOT)}
    common += ("--steps", step + 4)
    output = run(
        *(ROOT / "launch/slurm.sh", *common, "--output", killed, "--resume"),
        **{f"SLURM_{key}": value for key, value in slurm.items()},
        PATH=f"{tmp_path}{os.pathsep}{PATH}",
        MASTER_PORT=str(free_port()),
        NPROC_PER_NODE="1",
    )
    assert f"Resumed from {killed}/checkpoints/step-{step - 2}\n" in output
    assert ranks(2).run(train_in_rank, *common, "--output", whole) == [None, None]
    assert losses(killed) == losses(whole)
    assert not list(killed.glob("checkpoints/partial-*"))


@pytest.mark.exhaustive
def test_the_nodes_of_a_hostfile_train_together(tmp_path, short):
    hostfile, output = tmp_path / "hostfile", tmp_path / "run"
    hostfile.write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    arguments = ("--deepspeed_config", ROOT / "configs/zero3_adamw8bit.json", *short)
    arguments += ("--steps", 2, "--output", output)
    with two_nodes(tmp_path, ROOT / "launch/hostfile.sh", hostfile, *arguments) as nodes:
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
    assert len(list(output.glob("checkpoints/step-2/*optim_states.pt"))) == 2


def test_a_missing_hostfile_is_refused(tmp_path):
    command = [ROOT / "launch/hostfile.sh", tmp_path / "absent"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 2
    assert f"no hostfile {tmp_path}/absent" in done.stderr
