#!/usr/bin/env bash
# start.sh DIR llamacpp|ollama|vllm PORT [engine arguments]
# Serves the model `smollm2` on 127.0.0.1 with one thread, in the foreground, with telemetry off.
# DIR is the folder given to install.sh. CTX is a request's context. SLOTS is how many run at once
# (not on Ollama); SLOTS=default leaves that to llama.cpp, whose slots then share CTX tokens.
# ALIAS renames the model on llama.cpp.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "${1:?folder}" && pwd) engine=${2:?engine} port=${3:?port}
shift 3
context=${CTX:-2048} slots=${SLOTS:-2}
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 OMP_NUM_THREADS=1 MKL_NUM_THREADS=1

register_with_ollama() {
  for _ in $(seq 120); do
    "$root/ollama/bin/ollama" create smollm2 -f "$root/models/Modelfile" && return
    sleep 0.5
  done
}

case $engine in
  llamacpp)
    size=(-c "$context")
    [ "$slots" = default ] || size=(-c "$((context * slots))" -np "$slots")
    exec "$root/llamacpp/bin/llama-server" -m "$root/models/smollm2-135m-q8_0.gguf" \
      --alias "${ALIAS:-smollm2}" --host 127.0.0.1 --port "$port" --offline --metrics \
      -t 1 -tb 1 "${size[@]}" "$@"
    ;;
  ollama)
    mkdir -p "$root/ollama-home"
    export HOME=$root/ollama-home OLLAMA_MODELS=$root/models/ollama OLLAMA_HOST=127.0.0.1:$port \
      OLLAMA_NO_CLOUD=1 OLLAMA_NOPRUNE=1 OLLAMA_KEEP_ALIVE=-1 OLLAMA_CONTEXT_LENGTH=$context
    # Only a running server can register a model, so on the first start it appears a little later.
    if ! compgen -G "$OLLAMA_MODELS/manifests/*/library/smollm2/latest" >/dev/null; then
      register_with_ollama >/dev/null 2>&1 &
    fi
    exec "$root/ollama/bin/ollama" serve
    ;;
  vllm)
    # The wheel has no CPU kernels, so vllm-plugin/ supplies the forward pass.
    export PYTHONPATH=$here/vllm-plugin VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
      GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 VLLM_CACHE_ROOT=$root/vllm-cache \
      VLLM_CONFIG_ROOT=$root/vllm-cache
    exec "$root/vllm/bin/vllm" serve "$root/models/SmolLM2-135M-Instruct" \
      --served-model-name smollm2 --host 127.0.0.1 --port "$port" --dtype float32 --enforce-eager \
      --max-model-len "$context" --max-num-seqs "$slots" --kv-cache-memory-bytes 400000000 \
      --enable-prompt-tokens-details "$@"
    ;;
  *)
    echo "unknown engine: $engine" >&2
    exit 2
    ;;
esac
