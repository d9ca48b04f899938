#!/usr/bin/env bash
# install.sh DIR [ENGINE...]: puts llama.cpp, Ollama, Valkey, Node.js and a 135M chat model in DIR (1.9 GB).
# `vllm`, `lmdeploy` and `sglang` each add that engine's official wheel (7 to 9 GB).
# It installs only what is missing.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: install.sh DIR [vllm] [lmdeploy] [sglang]}"
cd "$1"

conda_install() {
  local folder=$1 program=$2 package=$3
  [ -x "$folder/bin/$program" ] && return
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install $folder from conda-forge: put it on PATH and run again" >&2
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$PWD/$folder" --channel conda-forge "$package"
}

conda_install llamacpp llama-server 'llama.cpp=9222=cpu*'
conda_install ollama ollama 'ollama=0.24.0=cpu*'
conda_install valkey valkey-server 'valkey-server=9.1.0'
conda_install node node 'nodejs=24.16.0'

if [ ! -x tools/bin/uv ]; then
  python3 -m venv tools
  tools/bin/pip install --quiet huggingface_hub==2.8.0 gguf==0.19.0 uv==0.13.15
fi

# The Modelfile is written last, so an interrupted download or conversion is repeated.
if [ ! -f models/Modelfile ]; then
  tools/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir models/SmolLM2-135M-Instruct \
    config.json generation_config.json model.safetensors \
    tokenizer.json tokenizer_config.json special_tokens_map.json
  tools/bin/python "$here/to_gguf.py" models/SmolLM2-135M-Instruct models/smollm2-135m-q8_0.gguf
  printf 'FROM ./smollm2-135m-q8_0.gguf\nPARAMETER num_thread 1\n' >models/Modelfile
fi

if [ ! -f models/smollm2-135m-q4_0.gguf ]; then
  llamacpp/bin/llama-quantize --allow-requantize models/smollm2-135m-q8_0.gguf models/q4_0.part Q4_0 \
    >models/quantize.log 2>&1
  mv models/q4_0.part models/smollm2-135m-q4_0.gguf
fi

if [ ! -f models/gpt2/tokenizer.json ]; then
  tools/bin/hf download openai-community/gpt2 tokenizer.json --local-dir models/gpt2
fi

wheel_install() {
  local engine=$1
  shift
  [ -x "$engine/bin/$engine" ] && return
  python3 -m venv "$engine"
  tools/bin/uv pip install --quiet --python "$engine/bin/python" "$@"
}

for engine in "${@:2}"; do
  case $engine in
    vllm) wheel_install vllm 'vllm[bench]==0.35.0' ;;
    lmdeploy) wheel_install lmdeploy lmdeploy==0.18.0 ;;
    sglang) wheel_install sglang --excludes "$here/sglang-shim/gpu-only.txt" sglang==1.0.1 ;;
    '') ;;
    *)
      echo "unknown engine: $engine" >&2
      exit 2
      ;;
  esac
done
