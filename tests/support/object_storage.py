"""A real S3 server: SeaweedFS."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster.network import with_port
from tests.support.cluster.processes import DIE_WITH_PARENT, free_ports
from tests.support.cluster.programs import program


@contextmanager
def running_s3(data: Path, address: str = "127.0.0.1", enter: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """Gives the variables that lead a client to it. It answers some seconds later."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "tester", "secretKey": "for-tests"}],
        "actions": ["Admin"],
    }
    (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": data, "s3.config": data / "s3.json"}
    flags |= {"s3": "true", "s3.ip.bind": address, "s3.port.iceberg": 0}
    flags |= {"master.telemetry": "false", "master.peers": "none"}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.minFreeSpace": "10MiB"}
    command = [*DIE_WITH_PARENT, *enter, program("weed"), "server", *(f"-{k}={v}" for k, v in flags.items())]
    with (data / "log").open("wb") as log, subprocess.Popen(command, cwd=data, stdout=log, stderr=log) as server:
        try:
            yield {
                "AWS_ENDPOINT_URL": f"http://{with_port(address, ports['s3.port'])}",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": "for-tests",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
