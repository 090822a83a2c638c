"""Hosts in network namespaces of the test's own, joined by a bridge. It takes root and iproute2."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

MPICH = str(Path(sys.executable).with_name("mpiexec"))
OPEN_MPI = shutil.which("mpiexec.openmpi")

# In place of ssh: runs a command in the namespace of the host that is named, under that host's name.
ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
index=${{1##*.}}; shift
exec ip netns exec {prefix}$index unshare --uts sh -c "hostname host$index; $*"
"""


def run(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def possible():
    return shutil.which("ip") and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0


class Network:
    """Host i has the address 10.77.0.i on its device `link`. Namespace 0 is their switch."""

    def __init__(self, folder, count):
        self.prefix = f"kp-test-{os.getpid()}-"
        self.hosts = [f"10.77.0.{index}" for index in range(1, count + 1)]
        self._enter = Path(folder, "enter")
        self._enter.write_text(ENTER.format(prefix=self.prefix))
        self._enter.chmod(0o755)

    def on(self, index, *command):
        return ["ip", "netns", "exec", f"{self.prefix}{index}", *map(str, command)]

    def environment(self, mpiexec):
        """Without these settings, ranks on one kernel would find each other through shared memory."""
        if mpiexec == MPICH:
            flags = f"-launcher ssh -launcher-exec {self._enter} -iface link"
        else:
            flags = f"--mca plm_rsh_agent {self._enter} --mca pml ob1 --mca btl tcp,self"
        path = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(__file__).parent)])
        return os.environ | {"KP_MPIEXEC": f"{mpiexec} {flags}", "UCX_TLS": "tcp,self", "PYTHONPATH": path}

    def moved_bytes(self, index):
        """To and from a host, headers included."""
        [link] = json.loads(run(*self.on(index, "ip", "-json", "-statistics", "link", "show", "dev", "link")))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    def processes(self):
        indexes = range(1, len(self.hosts) + 1)
        return [int(pid) for i in indexes for pid in run("ip", "netns", "pids", f"{self.prefix}{i}").split()]


@contextmanager
def network(folder, count=2):
    net = Network(folder, count)
    try:
        run("ip", "netns", "add", f"{net.prefix}0")
        run(*net.on(0, "ip", "link", "add", "name", "switch", "up", "type", "bridge"))
        for index, address in enumerate(net.hosts, 1):
            run("ip", "netns", "add", f"{net.prefix}{index}")
            peer = "peer", "name", "link", "netns", f"{net.prefix}{index}"
            run(*net.on(0, "ip", "link", "add", f"port{index}", "type", "veth", *peer))
            run(*net.on(0, "ip", "link", "set", "dev", f"port{index}", "master", "switch", "up"))
            run(*net.on(index, "ip", "address", "add", f"{address}/24", "dev", "link"))
            for device in ("lo", "link"):
                run(*net.on(index, "ip", "link", "set", "dev", device, "up"))
        yield net
    finally:
        for index in range(count + 1):
            subprocess.run(["ip", "netns", "delete", f"{net.prefix}{index}"], check=False)
