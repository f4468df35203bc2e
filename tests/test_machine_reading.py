"""NVML through the real nvidia-ml-py, and the host's limits."""

import os

import nvml_stand_in as stand_in
import pytest
from nvml_stand_in import Card, StandIn, uuid

from torchtriage.evidence import GIB, MIB
from torchtriage.evidence.machine import NO_LIBRARY, NO_MIG_INSTANCE, XidEvent
from torchtriage.machine import this_machines_cards
from torchtriage.machine.host import read_host
from torchtriage.machine.nvml import Nvml
from torchtriage.machine.visibility import visible

SLOW = Card("NVIDIA GeForce GTX 1070", (6, 1), 8192)
FAST = Card("NVIDIA GeForce RTX 3090", (8, 6), 24576)
NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return lambda *cards, **system: StandIn(tmp_path, *cards, **system).use_here(monkeypatch)


def first_state():
    nvml = Nvml()
    return nvml.state(nvml.gpus[0])


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (stand_in.LIBRARY_NOT_FOUND, NO_LIBRARY),
        (stand_in.DRIVER_NOT_LOADED, "Driver Not Loaded"),
        (stand_in.VERSION_MISMATCH, "Driver/library version mismatch"),
    ],
)
def test_a_driver_that_does_not_start_is_a_reading_not_an_error(driver, answer, words):
    driver(Card(), init=answer)
    nvml = Nvml()
    assert (nvml.driver.problem, nvml.gpus) == (words, ())
    assert (nvml.watch_xids(), nvml.new_xids(), this_machines_cards()) == (False, [], [])


@pytest.mark.parametrize(("release", "used_mib"), [("550.54.15", 900), ("470.82.01", 900 + 256)])
def test_memory_and_holders_on_new_and_old_drivers(driver, release, used_mib):
    ours, parent = os.getpid(), os.getppid()
    card = Card(used_mib=900, processes={ours: 800}, graphics={ours: 800, parent: 100})
    driver(card, driver=release)
    state = first_state()
    assert (state.used_bytes, state.free_bytes) == (used_mib * MIB, (15360 - 900 - 256) * MIB)
    listed = [(holder.pid, holder.used_bytes, holder.graphics) for holder in state.holders]
    assert listed == [(ours, 800 * MIB, False), (parent, 100 * MIB, True)]
    assert state.holders[0].name
    assert state.uncorrected_ecc_errors is None


def test_under_wddm_a_holders_memory_is_unknown_and_no_xids_come(driver):
    driver(Card(wddm=True, used_mib=900, processes={os.getpid(): 900}))
    nvml = Nvml()
    assert nvml.gpus[0].wddm
    assert [holder.used_bytes for holder in first_state().holders] == [None]
    assert not nvml.watch_xids()


def test_in_a_container_a_hosts_pid_is_not_taken_for_one_of_ours(driver, monkeypatch):
    driver(Card(processes={NO_SUCH_PID: 500, os.getpid(): 400}))
    monkeypatch.setattr(os, "readlink", lambda path: "pid:[4026532999]")
    state = first_state()
    assert state.foreign_pids
    assert [holder.name for holder in state.holders] == ["", ""]


def test_only_harmful_throttling_counts(driver):
    hot = stand_in.HW_SLOWDOWN | stand_in.HW_THERMAL
    driver(Card(throttle=stand_in.POWER_CAP), Card(throttle=hot))
    nvml = Nvml()
    assert [nvml.state(gpu).throttled_by for gpu in nvml.gpus] == [(), ("heat",)]


def test_xids_and_a_card_that_is_lost_while_we_watch(driver):
    machine = driver(Card(), Card())
    machine.xid(0, 13)
    nvml = Nvml()
    assert nvml.watch_xids()
    machine.xid(1, 48)
    assert (nvml.new_xids(), nvml.new_xids()) == ([XidEvent(uuid(1), 48)], [])
    machine.cards[1].error = stand_in.GPU_IS_LOST
    machine.xid(1, 79)
    assert nvml.new_xids() == [XidEvent(uuid(1), 79)]
    assert [nvml.state(gpu).problem for gpu in nvml.gpus] == ["", "GPU is lost"]


def test_cards_of_other_jobs_are_skipped_and_a_lost_one_is_kept(driver):
    driver(Card(error=stand_in.NO_PERMISSION), Card(), Card(error=stand_in.GPU_IS_LOST))
    gpus = Nvml().gpus
    assert [(gpu.index, gpu.problem) for gpu in gpus] == [(1, ""), (2, "GPU is lost")]
    assert visible(gpus, {"CUDA_VISIBLE_DEVICES": "0"}) == [gpus[0]]


def test_mig_instances_stand_in_for_their_card(driver):
    slices = [Card("A100 MIG 1g.5gb", total_mib=4864, used_mib=used) for used in (0, 700)]
    driver(Card("A100", (8, 0), mig=slices), Card("A100", (8, 0), mig=[]))
    nvml = Nvml()
    first, second, empty = nvml.gpus
    assert (second.capability, second.total_bytes) == ((8, 0), 4864 * MIB)
    state = nvml.state(second)
    assert (state.used_bytes, state.busy_percent) == (700 * MIB, None)
    assert empty.problem == NO_MIG_INSTANCE
    assert visible(nvml.gpus, {}) == [first]
    assert visible(nvml.gpus, {"CUDA_VISIBLE_DEVICES": second.uuid}) == [second]


@pytest.mark.parametrize(
    ("wanted", "order", "indices"),
    [
        (None, None, [1, 0]),
        (None, "PCI_BUS_ID", [0, 1]),
        ("0", None, [1]),
        ("1, 0", "PCI_BUS_ID", [1, 0]),
        ("0,7,1", "PCI_BUS_ID", [0]),
        (uuid(0)[:12], None, [0]),
        *((nothing, "PCI_BUS_ID", []) for nothing in ("", "-1", "0,0", "'0'", "2", "GPU-")),
    ],
)
def test_cudas_order_against_nvmls(driver, wanted, order, indices):
    driver(SLOW, FAST)
    settings = {"CUDA_VISIBLE_DEVICES": wanted, "CUDA_DEVICE_ORDER": order}
    environment = {name: value for name, value in settings.items() if value is not None}
    gpus = Nvml().gpus
    assert [gpu.index for gpu in visible(gpus, environment)] == indices


def test_this_machines_cards_keep_their_real_figures(driver, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver(Card(total_mib=15109), Card("NVIDIA Unheard Of", (8, 9), 20000))
    cards = this_machines_cards()
    assert [(card.name, card.capability, card.total_mib) for card in cards] == [
        ("NVIDIA Unheard Of", (8, 9), 20000),
        ("Tesla T4", (7, 5), 15109),
    ]
    assert cards[1].sm_count == 40


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.events": "oom 3\noom_kill 2",
            "sys/fs/cgroup/job/memory.max": GIB,
            "sys/fs/cgroup/job/memory.current": 700 * MIB,
            "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {200 * MIB}",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/not-mounted\n0::/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 500 * MIB,
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
        },
    ],
    ids=["a scheduler's version 2", "a container's version 1"],
)
def test_the_tightest_cgroup_limit(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    host = read_host(tmp_path)
    assert (host.cgroup_limit_bytes, host.cgroup_used_bytes, host.oom_kills) == (GIB, 500 * MIB, 2)


def test_a_host_without_cgroups_or_shm(tmp_path):
    host = read_host(tmp_path)
    assert 0 < host.ram_available_bytes <= host.ram_bytes
    assert (host.cgroup_limit_bytes, host.shm_bytes) == (None, None)
