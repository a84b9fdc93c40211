"""A worker's pod: our defaults, then the chart's, the hardware profile, the job's fields and the job's template."""

import math
from functools import reduce
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from rljob_api.errors import suggest
from rljob_api.lifecycle import WorkerId
from rljob_api.needs import devices_of
from rljob_api.protocol import (
    ASSIGNMENT_VARIABLE,
    HEALTH_ROUTE,
    HTTP_PORT,
    LOG_FORMAT_VARIABLE,
    READ_TOKEN_VARIABLE,
    RENDEZVOUS_PORT,
    TOKEN_VARIABLE,
    Assignment,
    WorkerRole,
)
from rljob_api.spec.pods import WORKER_CONTAINER, GenerationSpec, TrainerSpec
from rljob_api.status import Needs, Pinned
from rljob_operator.jobs.config import Config, Profile
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.names import ATTEMPT_LABEL, INDEX_LABEL, ROLE_LABEL
from rljob_operator.jobs.objects.overlay import overlay
from rljob_operator.jobs.objects.placement import away_from_avoided_nodes, closeness
from rljob_operator.jobs.objects.queues import may_request_disk, pod_marks
from rljob_operator.jobs.objects.resources import derived_needs, requests_for, shared_memory_limit
from rljob_operator.jobs.objects.shared import READ_TOKEN_KEY, SPEC_KEY, TOKEN_KEY
from rljob_operator.jobs.objects.storage import Mounts, output_uri
from rljob_operator.kube.kinds import Object

_ADDRESS_VARIABLE = "RLJOB_POD_IP"
_MODEL_CACHE = "/model-cache"
_OUTCOME_FILE = "/dev/termination-log"
_SCRATCH = "/scratch"
_SPEC_FOLDER = "/etc/rljob"
_WORKING_DIRECTORY = "/work"


def choose_image(job: Job, role: WorkerRole, config: Config) -> str:
    """The default has vLLM or SGLang in it where the pod runs one."""
    generation = job.plan.generation
    generates = generation is not None and generation.decoupled == (role == "generation")
    default = config.worker.images[generation.backend if generation and generates else "hf"]
    profiles = [*_chosen_profile(job, role, config), config.worker]
    own, *shared = (_main(each.template).get("image") for each in (_section(job, role), *profiles))
    return str(next(filter(None, (own, job.spec.image, *shared)), default))


def worker_pod(job: Job, pinned: Pinned, worker: WorkerId, config: Config) -> Object:
    try:
        return _build(job, pinned, worker, config)
    except (TypeError, ValueError, AttributeError, KeyError, ArithmeticError) as error:
        message = f"spec.{worker.role}.template: is not a pod template ({error}). See `kubectl explain pod.spec`."
        raise Blocked("InvalidPod", message, fatal=True) from None


def check_pods(job: Job, pinned: Pinned, config: Config) -> None:
    """Raises Blocked for a template or a profile of which no pod can be made."""
    for role in _roles(job):
        if _section(job, role).template or _chosen_profile(job, role, config):
            worker_pod(job, pinned, WorkerId(role, 0, 0), config)


def _build(job: Job, pinned: Pinned, worker: WorkerId, config: Config) -> Object:
    pod, on_gpu = _layered(job, pinned, worker, config)
    requested: dict[WorkerRole, Needs] = {}
    if config.worker.derive_resources:
        requested = {role: _derived(job, pinned, worker._replace(role=role), config) for role in _roles(job)}
        requests = requests_for(requested[worker.role], devices_of(job.plan, worker.role), on_gpu, _resources(pod))
        pod = overlay(pod, _template({"resources": {"requests": requests}}))
    assignment = _assignment(job, pinned, worker, pod, on_gpu, requested)
    pod = overlay(away_from_avoided_nodes(pod, job), _fixed(job, pinned, worker, assignment))
    pod["metadata"]["ownerReferences"] = job.names.metadata("")["ownerReferences"]
    return pod


def _layered(job: Job, pinned: Pinned, worker: WorkerId, config: Config) -> tuple[Object, bool]:
    """The pod as the chart and the job ask for it, and whether it has GPUs."""
    role, devices = worker.role, devices_of(job.plan, worker.role)
    profiles = [config.worker, *_chosen_profile(job, role, config)]
    accelerator = job.spec.accelerator or next((p.accelerator for p in profiles[::-1] if p.accelerator), "cpu")
    topology_keys = next((p.topology_keys for p in profiles[::-1] if p.topology_keys is not None), [])
    layers = [
        _defaults(job, pinned, role, config),
        closeness(job, worker, topology_keys),
        *(layer for profile in profiles for layer in (_hardware(profile, devices), profile.template)),
        _from_job(job, {} if accelerator == "cpu" else {accelerator: str(devices)}),
        pod_marks(job, pinned.scheduler, worker, config.scheduling),
        _section(job, role).template,
    ]
    pod: Object = reduce(overlay, layers, {})
    if accelerator != "cpu" and 0 < parse_quantity(_resources(pod).get("limits", {}).get(accelerator, 0)) < devices:
        message = f"its limit of {accelerator} is under the {devices} that the allocation gives a pod. Remove it."
        raise Blocked("InvalidPod", f"spec.{role}.template: {message}", fatal=True)
    return pod, accelerator != "cpu"


def _roles(job: Job) -> list[WorkerRole]:
    return ["trainer", "generation"] if job.plan.generation and job.plan.generation.decoupled else ["trainer"]


def _derived(job: Job, pinned: Pinned, worker: WorkerId, config: Config) -> Needs:
    pod, on_gpu = _layered(job, pinned, worker, config)
    requests_disk = may_request_disk(job, pinned.scheduler) and _scratch_is_on_the_nodes_disk(pod)
    return derived_needs(job, worker.role, on_gpu, _resources(pod), requests_disk)


def _scratch_is_on_the_nodes_disk(pod: Object) -> bool:
    name = {mount["mountPath"]: mount["name"] for mount in _main(pod)["volumeMounts"]}[_SCRATCH]
    volume: Object = next((volume for volume in pod["spec"]["volumes"] if volume["name"] == name), {})
    return "emptyDir" in volume and not (volume["emptyDir"] or {}).get("medium")


def _resources(pod: Object) -> Object:
    """The worker's own, and else those of the pod as a whole."""
    resources: Object = overlay(pod["spec"].get("resources", {}), _main(pod).get("resources", {}))
    return resources


def _section(job: Job, role: WorkerRole) -> TrainerSpec | GenerationSpec:
    return job.spec.trainer if role == "trainer" else job.spec.generation


def _chosen_profile(job: Job, role: WorkerRole, config: Config) -> list[Profile]:
    own = _section(job, role).profile
    name = own or job.spec.profile
    if name and name not in config.profiles:
        fix = suggest(name, config.profiles) if config.profiles else "Add it to the chart's profiles."
        raise Blocked("ProfileNotFound", f"spec.{f'{role}.' if own else ''}profile: there is no `{name}` here. {fix}")
    return [config.profiles[name]] if name else []


def _template(container: Object, **spec: Any) -> Object:
    return {"spec": {**spec, "containers": [{"name": WORKER_CONTAINER, **container}]}}


def _main(pod: Object) -> Object:
    containers = pod.get("spec", {}).get("containers") or ()
    return next((container for container in containers if container["name"] == WORKER_CONTAINER), {})


def _defaults(job: Job, pinned: Pinned, role: WorkerRole, config: Config) -> Object:
    chart = config.worker
    names, cache, staging = job.names, chart.model_cache, job.spec.generation.staging_size
    files = [{"configMap": {"name": names.files(index)}} for index in range(len(job.spec.files))]
    spec_file = {"secretName": job.secret_name, "items": [{"key": SPEC_KEY, "path": SPEC_KEY}]}
    shared = {"sizeLimit": shared_memory_limit(devices_of(job.plan, role))}
    sources: dict[tuple[str, str], Object] = {
        ("rljob-spec", _SPEC_FOLDER): {"secret": spec_file},
        ("files", _WORKING_DIRECTORY): {"projected": {"sources": files}} if files else {"emptyDir": {}},
        ("scratch", _SCRATCH): {"emptyDir": {"sizeLimit": staging} if staging and role == "generation" else {}},
        ("tmp", "/tmp"): {"emptyDir": {}},
        # A container's own 64 MB are too small for NCCL.
        ("shm", "/dev/shm"): {"emptyDir": {"medium": "Memory"} | (shared if chart.derive_resources else {})},
    }
    volumes: list[tuple[Object, Object]] = [
        ({"name": name, **source}, {"name": name, "mountPath": path}) for (name, path), source in sources.items()
    ]
    volumes += Mounts(output_uri(job)).volumes(job.spec, role, pinned.job_outputs)
    env = [{"name": LOG_FORMAT_VARIABLE, "value": config.log_format}]
    # Servers get their model from the trainer.
    if cache.claim_name and role == "trainer":
        claim = {"claimName": cache.claim_name}
        # A pod that names one claim in two volumes never starts.
        name = next((volume["name"] for volume, _ in volumes if volume.get("persistentVolumeClaim") == claim), None)
        mount: Object = {"name": name or "model-cache", "mountPath": _MODEL_CACHE, "readOnly": cache.read_only}
        volumes.append(({"name": mount["name"], "persistentVolumeClaim": claim}, mount))
        env.append({"name": "HF_HUB_CACHE", "value": f"{_MODEL_CACHE}/hub"})
        env += [] if cache.read_only else [{"name": "HF_DATASETS_CACHE", "value": f"{_MODEL_CACHE}/datasets"}]
    # A derived request covers it, and would take this one for the user's own.
    requests_staging = may_request_disk(job, pinned.scheduler) and not chart.derive_resources
    container = {
        "command": ["python", "-m", "rljob_worker"],
        "imagePullPolicy": chart.image_pull_policy,
        "workingDir": _WORKING_DIRECTORY,
        "env": env,
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "resources": {"requests": {"ephemeral-storage": staging} if staging and requests_staging else {}},
        "volumeMounts": [mount for _, mount in volumes],
        "readinessProbe": {
            "httpGet": {"path": HEALTH_ROUTE, "port": HTTP_PORT},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
            "failureThreshold": 3,
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return _template(
        container,
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        terminationGracePeriodSeconds=chart.grace_seconds,
        securityContext=chart.pod_security_context,
        imagePullSecrets=chart.image_pull_secrets,
        volumes=list({volume["name"]: volume for volume, _ in volumes}.values()),
    )


def _hardware(profile: Profile, devices: int) -> Object:
    resources = profile.resources_per_pod.model_dump()
    for section, amounts in profile.resources_per_device.model_dump().items():
        for name, amount in amounts.items():
            total = parse_quantity(amount) * devices + parse_quantity(resources[section].get(name, 0))
            resources[section][name] = f"{total:f}"
    container = {"resources": resources, "env": profile.env}
    if profile.capabilities:
        container["securityContext"] = {"capabilities": {"add": profile.capabilities}}
    return _template(container, nodeSelector=profile.node_selector, tolerations=profile.tolerations)


def _from_job(job: Job, devices: dict[str, str]) -> Object:
    spec = job.spec
    container = {"env": spec.env, "envFrom": spec.env_from, "resources": {"limits": devices}}
    account = {"serviceAccountName": spec.service_account_name} if spec.service_account_name else {}
    secrets = [secret.as_written() for secret in spec.image_pull_secrets]
    return {"metadata": {"labels": job.labels}, **_template(container, imagePullSecrets=secrets, **account)}


def _assignment(
    job: Job, pinned: Pinned, worker: WorkerId, pod: Object, on_gpu: bool, requested: dict[WorkerRole, Needs]
) -> Assignment:
    names, mounts, resources = job.names, Mounts(output_uri(job)), _resources(pod)
    cpus = resources.get("limits", {}).get("cpu") or resources.get("requests", {}).get("cpu")
    leader = names.pod(WorkerId("trainer", 0, worker.attempt))
    has_servers, devices = "generation" in _roles(job), devices_of(job.plan, worker.role)
    return Assignment(
        role=worker.role,
        job_name=names.name,
        job_uid=names.uid,
        spec_file=f"{_SPEC_FOLDER}/{SPEC_KEY}",
        index=worker.number,
        attempt=worker.attempt,
        accelerator="cuda" if on_gpu else "cpu",
        threads=max(1, math.floor(parse_quantity(cpus) / devices)) if cpus else None,
        output=mounts.path(output_uri(job)),
        job_outputs={name: mounts.path(uri) for name, uri in pinned.job_outputs.items()},
        scratch=_SCRATCH,
        outcome_file=_OUTCOME_FILE,
        followed=(worker.role, worker.number) == ("trainer", 0),
        grace_seconds=pod["spec"].get("terminationGracePeriodSeconds", 30),
        host="0.0.0.0",
        advertised_host=_ADDRESS_VARIABLE,
        rendezvous=f"{leader}.{names.stem}.{names.namespace}.svc:{RENDEZVOUS_PORT}" if worker.role == "trainer" else "",
        servers=[f"{names.servers}.{names.namespace}.svc:{HTTP_PORT}"] if has_servers else [],
        requested=requested,
        choice=job.status.choice,
        micro_batch_tokens=job.status.micro_batch_tokens,
    )


def _fixed(job: Job, pinned: Pinned, worker: WorkerId, assignment: Assignment) -> Object:
    """What no template may change, since the life cycle depends on it."""
    names, name, secret = job.names, job.names.pod(worker), job.secret_name
    # The kubelet expands $(NAME) in a value. Only the pod's address may be, never a manifest's text.
    text = assignment.model_dump_json().replace("$", "$$")
    text = text.replace(f'"advertisedHost":"{_ADDRESS_VARIABLE}"', f'"advertisedHost":"$({_ADDRESS_VARIABLE})"')
    env = [
        {"name": _ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}},
        {"name": READ_TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": secret, "key": READ_TOKEN_KEY}}},
        {"name": ASSIGNMENT_VARIABLE, "value": text},
    ]
    container = {
        "image": pinned.trainer_image if worker.role == "trainer" else pinned.generation_image,
        "env": env,
        "terminationMessagePath": _OUTCOME_FILE,
        # The other policy would copy the log, and any secret in it, into the pod's status.
        "terminationMessagePolicy": "File",
    }
    labels = {ROLE_LABEL: worker.role, INDEX_LABEL: str(worker.number), ATTEMPT_LABEL: str(worker.attempt)}
    metadata = {"namespace": names.namespace, "name": name, "labels": names.labels | labels}
    host = {"hostname": name, "subdomain": names.stem} if worker.role == "trainer" else {}
    template = _template(container, restartPolicy="Never", **host)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, **template}
