"""The job and its events as Kubernetes would show them, kept in the output folder for the dashboard."""

import json
import time
from contextlib import suppress
from pathlib import Path

from rljob_api.spec import RLJob
from rljob_api.status import JobStatus, Phase, PinnedChoice, format_time

STATUS = "rljob.json"
EVENTS = "events.jsonl"


class StatusFiles:
    def __init__(self, folder: Path, job: RLJob, uid: str) -> None:
        self._folder, self._job = folder, job.as_written()
        created = format_time(time.time())
        self.earlier_choice: PinnedChoice | None = None  # of a run that this one resumes
        with suppress(OSError, ValueError, KeyError):
            earlier = json.loads((folder / STATUS).read_bytes())
            created = earlier["metadata"]["creationTimestamp"]
            if earlier["metadata"]["uid"] == uid:
                self.earlier_choice = PinnedChoice.model_validate(earlier["status"]["choice"])
        self._job["metadata"] |= {"name": job.name, "uid": uid, "creationTimestamp": created}
        self._job["spec"].pop("env", None)  # an output folder gets passed around, and these may be secrets

    def write(self, old: JobStatus, new: JobStatus) -> None:
        events: list[tuple[str, str, str, int | None]] = []
        if new.restarts > old.restarts:
            events.append(("Warning", "Restarting", new.message, old.progress.step))
        elif (new.phase, new.reason) != (old.phase, old.reason):
            events.append(("Warning" if new.phase is Phase.FAILED else "Normal", new.reason, new.message, None))
        if new.autoscale and (decided := new.autoscale.news_since(old.autoscale)):
            events.append(("Normal", *decided, None))
        if (saved := new.progress.checkpoint_step) and saved != old.progress.checkpoint_step:
            events.append(("Normal", "Checkpoint", f"The newest checkpoint is of step {saved}.", saved))
        # A full disk is for the trainer to report, with its last checkpoint intact.
        with suppress(OSError):
            partial = self._folder / f".{STATUS}.new"
            partial.write_text(json.dumps({**self._job, "status": new.as_json()}, indent=2))
            partial.replace(self._folder / STATUS)
            with (self._folder / EVENTS).open("a") as file:
                for kind, reason, message, step in events:
                    when = {"time": format_time(time.time()), "step": step or new.progress.step}
                    print(json.dumps({**when, "type": kind, "reason": reason, "message": message}), file=file)
