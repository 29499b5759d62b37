"""Runs llama.cpp's converter on many folders, in a process apart since it brings its own `gguf`.

python run_converter.py SOURCE FOLDER...
"""

import sys
import traceback
from pathlib import Path


def main(source, *folders):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    import convert_hf_to_gguf as converter

    find_class = converter.get_model_class

    def without_vocabulary(*args, **options):
        """It takes only the tokenizers of published models."""
        found = find_class(*args, **options)
        getattr(found, "Ministral3Model", found).set_vocab = found._set_vocab_none
        # It expects every Qwen3.5 and Qwen3-Next to have an MTP layer.
        found.no_mtp = found.supports_mtp_export and not sys.argv[1].endswith("+mtp")
        return found

    converter.get_model_class = without_vocabulary
    for folder in folders:
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/f32.gguf"]
        try:
            converter.main()
        except (Exception, SystemExit):
            Path(folder, "error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
