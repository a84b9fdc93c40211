"""What must hold and exist before a job's first start. Each step can be done again, so a crash here is harmless."""

from rljob_api.bundle import UPLOADING_LABEL
from rljob_api.lifecycle import WorkerId
from rljob_api.status import JobStatus, Phase, Pinned
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.requests import create, together
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.names import Key
from rljob_operator.jobs.objects.pods import check_pods, choose_image, worker_pod
from rljob_operator.jobs.objects.queues import choose_scheduler
from rljob_operator.jobs.objects.shared import files_digest, network_policies, pinned_files, secret
from rljob_operator.jobs.objects.storage import claim_of, inputs_of, new_claim, output_uri
from rljob_operator.jobs.objects.upload import upload_offer
from rljob_operator.jobs.tokens import key_id
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.kinds import CLAIMS, CONFIG_MAPS, JOBS, Object


class Preparer:
    def __init__(self, api: AsyncKube, cache: Cache, config: Config, key: bytes) -> None:
        self._api, self._cache, self._config, self._key = api, cache, config, key

    async def prepare(self, job: Job) -> Pinned:
        """Raises Blocked. Nothing is made until all checks have passed, but for what an upload needs."""
        claim = new_claim(job, self._config.worker.storage)
        await self._check_own_claim(job, claim)
        if UPLOADING_LABEL in job.labels:
            await self._wait_for_upload(job, claim)
        pinned = await self._pin(job)
        copies = await self._copy_files(job)
        objects = [secret(job, self._key), *network_policies(job, self._config), *filter(None, [claim])]
        await together(create(self._api, body) for body in objects)
        pinned.files = [await self._store_copy(copy) for copy in copies]
        return pinned

    async def _wait_for_upload(self, job: Job, new: Object | None) -> None:
        if claim := claim_of(output_uri(job)):
            image = choose_image(job, "trainer", self._config)
            trainer = worker_pod(job, Pinned(trainer_image=image), WorkerId("trainer", 0, 0), self._config)
            offer = upload_offer(job.names, trainer, image, claim)
            for body in filter(None, [new, offer]):
                await create(self._api, body)
        message = "`rljob submit` is copying local files to the job's claim. If that was stopped, run it again."
        raise Blocked("WaitingForUpload", message)

    async def _store_copy(self, copy: Object) -> str:
        """The digest of what is stored. An earlier try may have copied what the source held then."""
        where = copy["metadata"]["namespace"], copy["metadata"]["name"]
        return files_digest(await create(self._api, copy) or await self._api.get(CONFIG_MAPS, *where) or copy)

    async def _pin(self, job: Job) -> Pinned:
        has_servers = job.plan.generation is not None and job.plan.generation.decoupled
        pinned = Pinned(
            trainer_image=choose_image(job, "trainer", self._config),
            generation_image=choose_image(job, "generation", self._config) if has_servers else None,
            scheduler=choose_scheduler(job, self._config.scheduling),
            key_id=key_id(self._key),
        )
        # A bad template or profile shows now, not after the jobs that this one waits for have run.
        check_pods(job, pinned, self._config)
        sources = dict.fromkeys(replica.model.from_job for replica in job.plan.replicas)
        # One that has failed ends the wait for the others.
        statuses = {name: await self._status_of(job, name) for name in sources if name}
        for name, status in statuses.items():
            if status is None or status.phase is not Phase.SUCCEEDED or not status.output_uri:
                state = f"is {status.phase}" if status else "does not exist yet"
                raise Blocked("WaitingForJob", f"fromJob names the job {name}, which {state}.")
            pinned.job_outputs[name] = status.output_uri
        for claim in filter(None, map(claim_of, inputs_of(job.spec, pinned.job_outputs))):
            if claim != claim_of(output_uri(job)):
                modes = await self._access_modes(job, claim)
                if job.plan.trainer_pods > 1 and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes):
                    raise _not_shared(f"{job.plan.trainer_pods} trainer pods read the claim {claim}", modes)
        return pinned

    async def _status_of(self, job: Job, name: str) -> JobStatus | None:
        if name == job.names.name:
            raise Blocked("InvalidSpec", "fromJob: names this job itself. Name the one before it.", fatal=True)
        other = self._cache.jobs.get(Key(job.names.namespace, name))
        # What ends the wait must not come from a job that has been deleted and created again since.
        if other and other.status.finished:
            body = await self._api.get(JOBS, job.names.namespace, name)
            other = Job.read(body) if body else None
            if other and other.status.observed_generation not in (None, other.definition.generation):
                raise Blocked("WaitingForJob", f"fromJob names the job {name}, which has just been edited.")
        if other and other.status.phase is Phase.FAILED:
            message = f"fromJob names the job {name}, which failed. {other.status.reason}: {other.status.message}"
            raise Blocked("DependencyFailed", message, fatal=True)
        return other.status if other else None

    async def _check_own_claim(self, job: Job, new: Object | None) -> None:
        claim = claim_of(output_uri(job))
        if claim is None:
            return
        modes = new["spec"]["accessModes"] if new else await self._access_modes(job, claim)
        if "ReadWriteMany" not in modes and job.plan.trainer_pods > 1:
            raise _not_shared(f"{job.plan.trainer_pods} trainer pods write to one claim", modes)
        if "ReadWriteMany" not in modes and job.spec.generation.weight_sync == "storage":
            raise _not_shared("with weightSync: storage, the servers read the trainer's claim", modes)

    async def _access_modes(self, job: Job, name: str) -> list[str]:
        claim = await self._api.get(CLAIMS, job.names.namespace, name)
        if claim is None:
            raise Blocked("ClaimNotFound", f"There is no PersistentVolumeClaim {name} in this namespace. Create it.")
        return list(claim["spec"].get("accessModes", ()))

    async def _copy_files(self, job: Job) -> list[Object]:
        copies: list[Object] = []
        found_in: dict[str, str] = {}
        for index, name in enumerate(job.spec.files):
            source = await self._api.get(CONFIG_MAPS, job.names.namespace, name)
            if source is None:
                message = f"spec.files[{index}]: there is no ConfigMap {name} in this namespace. Create it."
                raise Blocked("ConfigMapNotFound", message)
            for file in (*source.get("data", ()), *source.get("binaryData", ())):
                if found_in.setdefault(file, name) != name:
                    message = f"spec.files[{index}]: {name} and {found_in[file]} both hold {file}. Remove it from one."
                    raise Blocked("DuplicateFile", message)
            copies.append(pinned_files(job.names, index, source))
        return copies


def _not_shared(need: str, modes: list[str]) -> Blocked:
    fix = "Use a ReadWriteMany claim (storage.accessModes or storage.claimName), or object storage (storage.uri)."
    return Blocked("SharedStorageNeeded", f"spec.storage: {need}, which is {', '.join(modes)}. {fix}", fatal=True)
