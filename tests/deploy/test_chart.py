"""The chart, before a real API server. No pod runs."""

import subprocess
from pathlib import Path

import pytest
import trustme
import yaml

from support import models
from support.programs import ROOT, background, call, need
from support.server import eventually, free_port, serving

HERE, CHART = Path(__file__).parent, ROOT / "deploy/chart"
EVERY_OPTION = ["--values", HERE / "every-option.yaml"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    (folder / "config").touch()
    trustme.CA().private_key_pem.write_to_path(folder / "key")
    etcd = f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer} --log-level=error"
    api = f"""--etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://127.0.0.1:{port}
        --service-account-key-file=key --service-account-signing-key-file=key"""
    command = [need("kubectl", "kubernetes-client"), f"--kubeconfig={folder}/config", f"--cache-dir={folder}"]
    command += [f"--server=https://127.0.0.1:{port}", "--token=token", "--insecure-skip-tls-verify"]
    with (
        background(need("etcd", "etcd"), *etcd.split(), cwd=folder),
        background(need("kube-apiserver", "kubernetes-server"), *api.split(), cwd=folder),
    ):
        eventually(lambda: not subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode, 120)
        call(*command, "create", "namespace", "test")
        labels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        call(*command, "label", "namespace", "test", *labels)
        call(*command, "apply", "--filename", HERE / "service-monitor-kind.yaml")
        call(*command, "wait", "--for=condition=Established", "crd", "--all")
        yield command


def render(*values):
    return call(need("helm", "kubernetes-helm"), "template", "modelpool", CHART, "--namespace=test", *values)


def submit(kubectl, *values):
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return call(*kubectl, "apply", *strictly, "--filename=-", input=render(*values)).splitlines()


@pytest.mark.parametrize(("values", "objects"), [([], 3), (EVERY_OPTION, 6)])
def test_the_api_server_accepts_it(kubectl, values, objects):
    call(need("helm", "kubernetes-helm"), "lint", "--strict", CHART, *values)
    assert len(submit(kubectl, *values)) == objects


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("replica=3", "replica"),
        ("settings.api-key=secret", "api-key"),
        ("ingress.enabled=true", "ingress.host is required"),
        ("autoscaling.enabled=true,autoscaling.maxReplicas=1", "maxReplicas"),
        ("resources.requests.cpu=8", "less than or equal to cpu limit"),
        ("resources.limit.cpu=1", "unknown field"),
        ("models.volume.hostPath.path=/models", "PodSecurity"),
    ],
)
def test_a_broken_value_fails(kubectl, value, complaint):
    with pytest.raises(AssertionError, match=complaint):
        submit(kubectl, "--set", value)


def test_the_service_can_keep_a_caller_on_one_pod():
    helm = need("helm", "kubernetes-helm")
    assert "sessionAffinity: ClientIP" in call(helm, "template", CHART, "--set", "service.sessionAffinity=ClientIP")


def test_kserves_runtime_is_a_pod_that_the_api_server_accepts(kubectl):
    """KServe makes a pod of its containers. Its own schema is not at hand, so the other fields go unchecked."""
    runtime = yaml.safe_load((ROOT / "deploy/kserve-runtime.yaml").read_text())["spec"]
    spec = {"containers": runtime["containers"], "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}}
    template = {"metadata": {"annotations": runtime["annotations"]}, "spec": spec}
    text = yaml.safe_dump({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "m"}, "template": template})
    strictly = ("--namespace=test", "--dry-run=server", "--validate=strict", "--warnings-as-errors")
    assert "created" in call(*kubectl, "apply", *strictly, "--filename=-", input=text)


def test_the_server_takes_the_charts_flags(tmp_path):
    deployment = next(one for one in yaml.safe_load_all(render(*EVERY_OPTION)) if one["kind"] == "Deployment")
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["/models", "/fetched"]
    arguments.remove("--grpc-port=8001")  # which needs an extra
    flags = [word for word in arguments if word.startswith("--")]
    with serving(models.save(models.scale(2), tmp_path / "m.onnx"), *flags) as server:
        assert server.metric("modelpool_memory_budget_bytes") == 4e9


@pytest.mark.parametrize(
    ("value", "scheme"),
    [
        ("replicas=1", "HTTP"),
        ("tls.secretName=certificate", "HTTPS"),
        ("settings.ssl-certfile=/models/both.pem", "HTTPS"),
        ("env[0].name=MODELPOOL_SSL_CERTFILE,env[0].value=/models/both.pem", "HTTPS"),
    ],
)
def test_probes_follow_tls(kubectl, value, scheme):
    assert submit(kubectl, "--set", value)
    deployment = next(one for one in yaml.safe_load_all(render("--set", value)) if one["kind"] == "Deployment")
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    assert {container[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "liveness", "readiness")} == {scheme}


def test_pod_labels_are_added_and_leave_the_selector_whole():
    deployment = next(one for one in yaml.safe_load_all(render(*EVERY_OPTION)) if one["kind"] == "Deployment")["spec"]
    labels = deployment["selector"]["matchLabels"] | {"azure.workload.identity/use": "true"}
    assert deployment["template"]["metadata"]["labels"] == labels
