"""Puts back what a job owns beside its pods, when someone has deleted or changed it."""

from collections.abc import Sequence

from rljob_api.lifecycle import Cause
from rljob_api.status import Pinned
from rljob_operator.controller.events import record
from rljob_operator.controller.requests import create, patch, together
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.objects.pods import worker_pod
from rljob_operator.jobs.objects.queues import POD_GROUP_SCHEDULERS, pod_group
from rljob_operator.jobs.objects.shared import files_digest, network_policies, pinned_files, secret, services
from rljob_operator.jobs.pod import Pod
from rljob_operator.jobs.tokens import key_id
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CONFIG_MAPS, PODS, SECRETS, Kind, Object


class Restorer:
    """It asks and does not watch: the right to watch Secrets is the right to read them all."""

    def __init__(self, api: AsyncKube, config: Config, key: bytes) -> None:
        self._api, self._config, self._key = api, config, key

    async def restore(self, job: Job, pinned: Pinned, pods: Sequence[Pod], published: bool) -> None:
        """`pods` are those that run or are about to. `published`: the Services have been made before.

        Raises Blocked, when it has done all that it can.
        """
        steps = [self._keep(job, policy) for policy in network_policies(job, self._config)]
        if any(pod.worker.placed_at is not None for pod in pods):
            steps += [self._keep(job, service, is_new=not published) for service in services(job)]
        steps += [self._keep_secret(job, pinned, pods), self._keep_pod_group(job, pinned, pods)]
        steps += [self._keep_files(job, pinned, index) for index in range(len(job.spec.files))]
        try:
            await together(steps)
        except Blocked as blocked:
            # Never fatal: all of this was accepted once, and the job may be days into its training.
            raise Blocked(*blocked.obstacle.cause) from None

    async def _keep(self, job: Job, body: Object, is_new: bool = False) -> None:
        found = await self._api.get(Kind.of(body), job.names.namespace, body["metadata"]["name"])
        if found is None:
            if await create(self._api, body) and not is_new:
                await self._tell(job, body, "was deleted, and has been made again.")
        # The API server leaves out what is false or empty, and has the last word on whether anything differed.
        elif any((found["spec"].get(field) or None) != (value or None) for field, value in body["spec"].items()):
            stored = await patch(self._api, body, {"spec": _replacing(found["spec"], body["spec"])})
            if stored["spec"] != found["spec"]:
                await self._tell(job, body, "was not as the job needs it, and has been set right.")

    async def _keep_secret(self, job: Job, pinned: Pinned, pods: Sequence[Pod]) -> None:
        body = secret(job, self._key)
        if not await self._secret_is_missing(body):
            return
        is_new = job.secret_name != job.names.stem and not any(pod.worker.id.role == "trainer" for pod in pods)
        done = "holds the edited settings." if is_new else "was deleted, and has been made again."
        if pinned.key_id != key_id(self._key) and job.plan.generation and job.plan.generation.decoupled:
            # Pods that hold the old token would refuse every new one. They go first, so a crash here leaves none.
            await together(self._api.delete(PODS, job.names.namespace, pod.name, pod.uid) for pod in pods)
            done += " Its token is a new one, so the job's pods are replaced."
        elif is_new:
            done = ""
        if await create(self._api, body) and done:
            await self._tell(job, body, done)

    async def _secret_is_missing(self, body: Object) -> bool:
        """The operator may not read it, so it tries whether the name is free."""
        try:
            await self._api.request("POST", SECRETS.path(body["metadata"]["namespace"]), body, dryRun="All")
        except ApiError as error:
            # A full quota refuses even what is there already. If it is not, the next pod says so.
            if error.status not in (400, 403, 409, 422):
                raise
            return False
        return True

    async def _keep_pod_group(self, job: Job, pinned: Pinned, pods: Sequence[Pod]) -> None:
        trainer = next((pod.worker.id for pod in pods if pod.worker.id.role == "trainer"), None)
        if trainer is None or pinned.scheduler not in POD_GROUP_SCHEDULERS:
            return
        pod = worker_pod(job, pinned, trainer, self._config)
        group = pod_group(job, pinned.scheduler, trainer.attempt, pod, self._config.scheduling)
        if not await self._api.exists(Kind.of(group), job.names.namespace, group["metadata"]["name"]):
            await create(self._api, group)
            await self._tell(job, group, "was deleted, and has been made again.")

    async def _keep_files(self, job: Job, pinned: Pinned, index: int) -> None:
        namespace, copy, name = job.names.namespace, job.names.files(index), job.spec.files[index]
        if await self._api.exists(CONFIG_MAPS, namespace, copy):
            return
        source = await self._api.get(CONFIG_MAPS, namespace, name)
        if source is None or (pinned.files and pinned.files[index] != files_digest(source)):
            raise Blocked(
                "FilesLost",
                f"spec.files[{index}]: the job's copy {copy} was deleted, and the ConfigMap {name} "
                f"{'has changed since the first start' if source else 'is gone too'}. Put {name} back as it was, or "
                "go on in a new job with resumeFrom.",
            )
        body = pinned_files(job.names, index, source)
        unchecked = "" if pinned.files else ", which may have changed since the first start"
        if await create(self._api, body):
            await self._tell(job, body, f"was deleted, and has been copied again from {name}{unchecked}.")

    async def _tell(self, job: Job, body: Object, what: str) -> None:
        await record(self._api, job, Cause("Restored", f"The {body['kind']} {body['metadata']['name']} {what}"))


def _replacing(found: Object, wanted: Object) -> Object:
    """A merge patch that sets the wanted fields whole: it also removes what was added inside them."""
    return {
        key: dict.fromkeys(found[key]) | _replacing(found[key], value)
        if isinstance(value, dict) and isinstance(found.get(key), dict)
        else value
        for key, value in wanted.items()
    }
