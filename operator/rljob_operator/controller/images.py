"""Pins an image to the digest that its first pod ran, so that a tag that moves changes no running job."""

from rljob_api.status import Pinned
from rljob_operator.jobs.pod import Pod


def pin_digests(pinned: Pinned, pods: list[Pod]) -> Pinned:
    images = {"trainer": pinned.trainer_image, "generation": pinned.generation_image or ""}
    for pod in pods:
        images[pod.worker.id.role] = _with_digest(images[pod.worker.id.role], pod.image_id)
    update = {"trainer_image": images["trainer"], "generation_image": images["generation"] or None}
    return pinned.model_copy(update=update)


def _with_digest(image: str, image_id: str) -> str:
    """An image that was loaded into the node, not pulled, has no digest under its own name, and stays as it is."""
    source, _, digest = image_id.rpartition("://")[2].partition("@")
    folder, slash, last = image.rpartition("/")
    repository = folder + slash + last.partition(":")[0]
    pulled = digest.startswith("sha256:") and f"/{source}".endswith(f"/{repository}")
    return f"{image}@{digest}" if pulled and "@" not in image else image
