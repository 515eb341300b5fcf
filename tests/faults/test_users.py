"""Several users, and several containers."""

import os

import pytest

pytestmark = pytest.mark.linux

ALICE, BOB, STAFF = 61001, 61002, 61000
SHARED = "/dev/shm/shared"
IMPORTS = "from support.callers import *; from support.sandbox import become"

# Says when it has joined the queue behind one job, and then waits for its turn.
WAIT = """
def watch():
    while len(active_jobs("k")) < 2:
        time.sleep(0.001)
    say("waiting", *[job.pid for job in active_jobs("k")])
threading.Thread(target=watch).start()
hold()
"""


def as_user(user, source):
    return f"{IMPORTS}; become({user}, [{STAFF}]); os.umask(0o077)\n{source}"


@pytest.mark.parametrize("mode", ["770", "2770", "1777"])
def test_a_second_user_follows_a_first_who_has_umask_077_and_is_killed(sandbox, mode):
    sandbox.sh(f"mkdir {SHARED}; chgrp {STAFF} {SHARED}; chmod {mode} {SHARED}")
    alice = sandbox.script(as_user(ALICE, "hold()"), SHARED).expect("running")
    bob = sandbox.script(as_user(BOB, WAIT), SHARED)
    bob.expect(f"waiting {alice.pid} {bob.pid}")
    alice.kill()
    bob.expect("running")
    alice = sandbox.script(as_user(ALICE, WAIT), SHARED)
    alice.expect(f"waiting {bob.pid} {alice.pid}")
    bob.tell()
    alice.expect("running")


def test_the_default_queue_is_closed_to_other_users(sandbox):
    sandbox.script(as_user(ALICE, "hold()")).expect("running")
    sandbox.script(as_user(BOB, "say(active_jobs()); attempt(timeout=0)")).expect("[]", "ran")
    intruder = sandbox.script(as_user(BOB, "attempt()"), f"/dev/shm/serialjobs-{ALICE}")
    assert intruder.read().startswith("SetupError")


def test_a_process_that_drops_root_moves_to_its_new_users_default_queue(sandbox):
    alice = sandbox.script(as_user(ALICE, "hold()")).expect("running")
    server = sandbox.script(f"{IMPORTS}; attempt(); become({ALICE})\n{WAIT}")
    server.expect("ran", f"waiting {alice.pid} {server.pid}")
    alice.tell()
    server.expect("running")


@pytest.mark.parametrize("directory", [None, SHARED])
def test_a_job_that_drops_root_keeps_its_turn_and_hands_it_on(sandbox, directory):
    source = f"{IMPORTS}; by_call(lambda: (become({ALICE}), attempt(timeout=0), hear())); hear()"
    server = sandbox.script(source, directory).expect("ran")
    root = sandbox.script(IMPORTS + WAIT, directory)
    root.expect(f"waiting {server.pid} {root.pid}")
    server.tell()
    root.expect("running")


def test_a_process_that_drops_root_goes_on_in_a_directory_that_its_new_user_owns(sandbox):
    sandbox.sh(f"mkdir -m 700 {SHARED}; chown {ALICE} {SHARED}")
    source = f"{IMPORTS}; attempt(); become({ALICE}); hear()\n{WAIT}"
    server = sandbox.script(source, SHARED).expect("ran")
    root = sandbox.script(f"{IMPORTS}; hold()", SHARED).expect("running")
    server.tell()
    server.expect(f"waiting {root.pid} {server.pid}")
    root.tell()
    server.expect("running")


@pytest.mark.parametrize(
    ("trap", "cause"),
    [
        (f"mkdir -m 777 $place; chown {BOB} $place", f"belongs to user {BOB}"),
        (f"mkdir -m 700 $place; chown {BOB} $place", f"belongs to user {BOB}"),
        (f"mkdir -m 777 $place; chown {ALICE} $place", "open to other users"),
        (f"mkdir -m 700 {SHARED}; chown {ALICE} {SHARED}; ln -s {SHARED} $place", "symbolic link"),
        (f"ln -s {SHARED} $place", "symbolic link"),
        ("touch $place", "a file"),
    ],
)
def test_a_default_directory_that_somebody_else_prepared_is_refused_and_left_alone(sandbox, trap, cause):
    place = f"/dev/shm/serialjobs-{ALICE}"
    before = sandbox.sh(f"place={place}; {trap}; find /dev/shm -printf '%p %m %U\\n'")
    [said] = sandbox.script(as_user(ALICE, "attempt()")).finish()
    assert said.startswith("SetupError") and place in said and cause in said
    assert sandbox.sh("find /dev/shm -printf '%p %m %U\\n'") == before


def test_a_link_in_place_of_the_roster_is_not_followed(sandbox):
    sandbox.sh(f"mkdir {SHARED}; cd {SHARED}; echo precious > ../file; ln -s ../file serialjobs.roster")
    assert sandbox.script(f"{IMPORTS}; attempt()", SHARED).read().startswith("SetupError")
    assert sandbox.sh("cat /dev/shm/file") == ["precious"]


def test_without_dev_shm_a_user_still_has_one_queue(sandbox):
    user = 1_000_000 + os.getpid()  # /tmp is the real one
    sandbox.sh("mount -t tmpfs tmpfs /dev")
    try:
        first = sandbox.script(as_user(user, "hold()")).expect("running")
        second = sandbox.script(as_user(user, f"os.environ['TMPDIR'] = '/var/tmp'\n{WAIT}"))
        second.expect(f"waiting {first.pid} {second.pid}")
        first.kill()
        second.expect("running")
    finally:
        sandbox.sh(f"rm -r /tmp/serialjobs-{user}")


@pytest.mark.parametrize("ending", ["finishes", "is killed"])
def test_two_containers_that_are_both_pid_1_take_turns_on_a_volume(sandbox, ending):
    def container(name, source):
        mount = f'mkdir /dev/shm/{name} && mount --bind {SHARED} /dev/shm/{name} && exec "$@"'
        prefix = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", mount, "sh"]
        return sandbox.script(f"{IMPORTS}\n{source}", f"/dev/shm/{name}/queues", prefix)

    sandbox.sh(f"mkdir {SHARED}")
    first = container("first", "hold(); hear()").expect("running")
    second = container("second", "attempt(timeout=0)" + WAIT)
    assert second.read().startswith("WaitTimeout")
    second.expect("waiting 1 1")
    first.tell() if ending == "finishes" else first.kill()
    second.expect("running")
