"""data.processorArgs, written into a view of the model's folder, so that all who load its processor agree."""

import json
from pathlib import Path
from typing import Any

from rljob_api.errors import ManifestError, suggest
from rljob_worker.modeling.processor import load_processor

_OWN, _IMAGES = "processor_config.json", "preprocessor_config.json"


def with_processor_args(folder: Path, view: Path, arguments: dict[str, Any], trust_remote_code: bool) -> Path:
    """`view` gets a link to each of the other files."""
    processor = load_processor(folder, trust_remote_code)
    of_processor = processor.to_dict().keys() - {"image_processor", "processor_class"}
    of_images = {*processor.image_processor.to_dict(), *processor.image_processor.valid_kwargs.__annotations__}
    for name in arguments.keys() - of_processor - of_images:
        hint = suggest(name, sorted(of_processor | of_images))
        raise ManifestError(f"spec.data.processorArgs.{name}: the model's processor has no such setting. {hint}")

    files = {name: json.loads((folder / name).read_bytes()) for name in (_OWN, _IMAGES) if (folder / name).exists()}
    own = files.setdefault(_OWN, {})
    for images in filter(None, (own.get("image_processor"), files.get(_IMAGES))):
        for name in ("min_pixels", "max_pixels") if "size" in arguments else ():  # they would overrule it
            images.pop(name, None)
        images.update({name: value for name, value in arguments.items() if name in of_images})
    own.update({name: value for name, value in arguments.items() if name in of_processor})

    view.mkdir(parents=True, exist_ok=True)
    for stale in view.iterdir():
        stale.unlink()
    for file in folder.iterdir():
        if file.name not in files:
            (view / file.name).symlink_to(file.absolute())
    for name, settings in files.items():
        (view / name).write_text(json.dumps(settings, indent=2))
    return view
