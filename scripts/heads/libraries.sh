# Installs the libraries that define the heads' formats into $venv, apart from draftwire's own.
# HEADS_VENV names that folder (default: .venv-heads).
venv=$(realpath -m "${HEADS_VENV:-$here/../../.venv-heads}")

if [ ! -e "$venv/ready" ]; then
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-compile torch==2.13.0 transformers==5.15.0 \
    loguru==0.7.3 pydantic==2.14.4 pydantic-settings==2.16.4 safetensors==0.8.0
  # Their own pins clash with one another and bring whole serving stacks.
  "$venv/bin/pip" install --quiet --no-compile --no-deps \
    dflash==0.1.0 eagle-llm==1.2.1 specforge==0.2.0 speculators==0.9.0
  touch "$venv/ready"
fi
