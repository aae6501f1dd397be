"""A real etcd, API server and scheduler on loopback. There is no kubelet and no operator."""

import contextlib
import json
import secrets
import subprocess
import time

import requests

from tokenmill.machine import free_port


class Refused(Exception):
    """By the API server."""


class ControlPlane:
    def __init__(self, folder):
        self._folder, self._port, self._processes = folder, free_port(), {}
        self._url, token = f"https://127.0.0.1:{self._port}", secrets.token_hex(16)
        self._certificate, self._config = folder / "apiserver.crt", folder / "kubeconfig"
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, str(self._certificate)
        self._session.headers["Authorization"] = f"Bearer {token}"
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": self._url, "certificate-authority": str(self._certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))

    def start(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key = self._folder / "accounts.key"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        self._run(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            f"--cert-dir={self._folder}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--token-auth-file={self._folder / 'tokens'}",
            "--service-account-issuer=https://tokenmill.invalid",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            # These wait for controllers, of which there are none.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        self.wait_until(self._is_ready)
        self._run(
            "kube-scheduler",
            f"--kubeconfig={self._config}",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=1000",
        )

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _run(self, program, *options):
        with (self._folder / f"{program}.log").open("w") as log:
            self._processes[program] = subprocess.Popen([program, *options], stdout=log, stderr=log)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self._session.get(f"{self._url}/readyz", timeout=5).ok

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not (value := condition()):
            for program, process in self._processes.items():
                assert process.poll() is None, (self._folder / f"{program}.log").read_text()[-2000:]
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.05)
        return value

    def call(self, method, path, body=None, **query):
        """On the core API."""
        url = f"{self._url}/api/v1/{path}"
        reply = self._session.request(method, url, json=body, params=query, timeout=30)
        if not reply.ok:
            raise Refused(reply.json()["message"])
        return reply.json()

    def kubectl(self, *arguments, text=None):
        own = f"--kubeconfig={self._config}", f"--cache-dir={self._folder / 'cache'}"
        command = ["kubectl", *own, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout
