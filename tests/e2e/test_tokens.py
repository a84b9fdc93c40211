"""Every route but health wants the job's own token."""

import base64
import json

from rljob_api import protocol
from rljob_worker.generation import messages
from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import LINGER, tiny_job

pytestmark = SLOW

WEIGHTS = "/weights/0-1/manifest.json"
REPORTS = [protocol.REPORT_ROUTE, protocol.METRICS_ROUTE]
COMMANDS = [messages.FETCH_ROUTE, messages.SERVE_ROUTE, messages.GENERATE_ROUTE]
REFUSED = {401, 403}


def tokens_of(job):
    [secret] = job.team.get("secrets", "-l", f"rljob.dev/job={job.name}")["items"]
    return [base64.b64decode(secret["data"][key]).decode() for key in ("token", "read-token")]


def test_a_request_without_the_jobs_token_is_refused_on_every_route(release, tiny_team):
    team = tiny_team
    job = team.submit(tiny_job("ours", "grpo", allocation="hf.d1m1p1+d1m1p1", steps=100, hooks=LINGER))
    other = team.submit(tiny_job("theirs", "sft"))
    other.succeeds()
    job.trains_on(1)
    (token, read_token), foreign = tokens_of(job), tokens_of(other)
    [trainer], [server] = ([pod["status"]["podIP"] for pod in job.pods(role)] for role in ("trainer", "generation"))
    ports = [f"{trainer}:{protocol.HTTP_PORT}", f"{server}:{protocol.HTTP_PORT}"]
    weights_port = f"{trainer}:{protocol.Assignment.model_fields['weights_port'].default}"

    reporting = [("GET", port + route) for port in ports for route in REPORTS]
    reporting += [("GET", ports[0] + route) for route in (protocol.HISTORY_ROUTE, protocol.SAMPLES_ROUTE)]
    guarded = [("GET", weights_port + WEIGHTS), ("GET", ports[1] + WEIGHTS), ("GET", ports[1] + messages.STATE_ROUTE)]
    guarded += [("POST", ports[1] + route) for route in COMMANDS]
    # From one of the job's own pods, so that it is the token that refuses and not the NetworkPolicy.
    [pod] = job.ready_pods("trainer")

    def statuses(calls, token):
        requests = json.dumps([(method, f"http://{address}", token) for method, address in calls])
        return set(json.loads(team.run_script(pod, "request.py", input=requests).stdout))

    assert statuses([("GET", port + protocol.HEALTH_ROUTE) for port in ports], None) == {200}
    for wrong in (None, *foreign):
        assert statuses(reporting + guarded, wrong) <= REFUSED
    assert statuses(reporting, read_token) == {200}
    assert statuses(guarded, read_token) <= REFUSED
    assert not statuses(reporting + guarded, token) & REFUSED

    job.trains_on(1)
    assert team.kubectl("exec", pod, "--", "ls", "/var/run/secrets/kubernetes.io", check=False).returncode
    visible = team.story() + release.logs()
    assert not [secret for secret in (token, read_token) if secret in visible]
