#!/usr/bin/env bash
# start.sh DIR llamacpp|ollama|vllm|vllm-timed|lmdeploy|sglang PORT [engine arguments]
# Serves the model `smollm2` on 127.0.0.1 with one thread, in the foreground, with telemetry off.
# DIR is the folder given to install.sh. CTX is a request's context. SLOTS is how many run at once
# (not on Ollama); SLOTS=default leaves that to llama.cpp, whose slots then share CTX tokens.
# ALIAS renames the model on llama.cpp and vLLM. TOOLS=1 gives it a template with tools on Ollama.
# SWAP=1 serves `smollm2` and `smollm2-q4` on llama.cpp or Ollama, with room for one of them.
# vllm-timed computes nothing, and holds KV_TOKENS; see vllm-plugin/timed_worker.py for its speed.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "${1:?folder}" && pwd) engine=${2:?engine} port=${3:?port}
shift 3
context=${CTX:-2048} slots=${SLOTS:-2}
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 OMP_NUM_THREADS=1 MKL_NUM_THREADS=1

# Only a running server can register a model, so on the first start it appears a little later.
register_with_ollama() {
  compgen -G "$OLLAMA_MODELS/manifests/*/library/$1/latest" && return
  for _ in $(seq 120); do
    "$root/ollama/bin/ollama" create "$1" -f "$2" && return
    sleep 0.5
  done
}

case $engine in
  llamacpp)
    size=(-c "$context")
    [ "$slots" = default ] || size=(-c "$((context * slots))" -np "$slots")
    models=(-m "$root/models/smollm2-135m-q8_0.gguf" --alias "${ALIAS:-smollm2}")
    if [ -n "${SWAP:-}" ]; then
      mkdir -p "$root/models/swap"
      ln -sf ../smollm2-135m-q8_0.gguf "$root/models/swap/smollm2.gguf"
      ln -sf ../smollm2-135m-q4_0.gguf "$root/models/swap/smollm2-q4.gguf"
      models=(--models-dir "$root/models/swap" --models-max 1)
    fi
    exec "$root/llamacpp/bin/llama-server" "${models[@]}" --host 127.0.0.1 --port "$port" --offline --metrics \
      -t 1 -tb 1 "${size[@]}" "$@"
    ;;
  ollama)
    mkdir -p "$root/ollama-home"
    store=$root/models/ollama modelfile=$root/models/Modelfile
    if [ -n "${TOOLS:-}" ]; then
      # Named for the template, so that a change to it is registered.
      store+=-$(cksum <"$here/ollama-tools.template" | cut -d' ' -f1) modelfile+=.tools
      printf '%s\nTEMPLATE """%s\n"""\n' "$(<"$root/models/Modelfile")" \
        "$(<"$here/ollama-tools.template")" >"$modelfile"
    fi
    export HOME=$root/ollama-home OLLAMA_MODELS=$store OLLAMA_HOST=127.0.0.1:$port \
      OLLAMA_NO_CLOUD=1 OLLAMA_NOPRUNE=1 OLLAMA_KEEP_ALIVE=-1 OLLAMA_CONTEXT_LENGTH=$context
    if [ -n "${SWAP:-}" ]; then
      export OLLAMA_MODELS=$store-swap OLLAMA_MAX_LOADED_MODELS=1
      sed s/q8_0/q4_0/ "$modelfile" >"$modelfile.q4"
      register_with_ollama smollm2-q4 "$modelfile.q4" >/dev/null 2>&1 &
    fi
    register_with_ollama smollm2 "$modelfile" >/dev/null 2>&1 &
    exec "$root/ollama/bin/ollama" serve
    ;;
  vllm | vllm-timed)
    # The wheel has no CPU kernels, so vllm-plugin/ supplies the forward pass.
    export PYTHONPATH=$here/vllm-plugin VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
      GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 VLLM_CACHE_ROOT=$root/vllm-cache \
      VLLM_CONFIG_ROOT=$root/vllm-cache
    # It would want a NUMA node for each data-parallel rank.
    export VLLM_CPU_OMP_THREADS_BIND=nobind
    worker=(--kv-cache-memory-bytes 400000000 --enable-prompt-tokens-details)
    if [ "$engine" = vllm-timed ]; then
      export VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 TOKENIZERS_PARALLELISM=false
      bytes_a_token=8
      worker=(--worker-cls timed_worker.Worker
        --kv-cache-memory-bytes "$((${KV_TOKENS:?} * bytes_a_token))")
    fi
    exec "$root/vllm/bin/vllm" serve "$root/models/SmolLM2-135M-Instruct" \
      --served-model-name "${ALIAS:-smollm2}" --host 127.0.0.1 --port "$port" --dtype float32 \
      --enforce-eager --max-model-len "$context" --max-num-seqs "$slots" "${worker[@]}" "$@"
    ;;
  lmdeploy)
    # Its PyTorch engine needs CUDA, so lmdeploy-shim/ supplies attention on the CPU.
    export LMDEPLOY_ENABLE_CHECK_ENV=0 HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0 \
      TOKENIZERS_PARALLELISM=false
    exec "$root/lmdeploy/bin/python" "$here/lmdeploy-shim/lmdeploy_cpu.py" serve api_server \
      "$root/models/SmolLM2-135M-Instruct" --model-name smollm2 --server-name 127.0.0.1 \
      --server-port "$port" --backend pytorch --eager-mode --session-len "$context" \
      --max-batch-size "$slots" --num-gpu-blocks 128 "$@"
    ;;
  sglang)
    # Its own CPU mode. sglang-shim/ only lets it start without the compiled kernels.
    export PYTHONPATH=$here/sglang-shim SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 \
      GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 TOKENIZERS_PARALLELISM=false \
      SGLANG_CACHE_DIR=$root/sglang-cache
    # By default torch would listen for its peers on every address.
    store=$SGLANG_CACHE_DIR/store-$port
    mkdir -p "$SGLANG_CACHE_DIR"
    rm -f "$store"
    export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$store
    exec "$root/sglang/bin/sglang" serve --model-path "$root/models/SmolLM2-135M-Instruct" \
      --served-model-name smollm2 --host 127.0.0.1 --port "$port" --device cpu --dtype float32 \
      --attention-backend torch_native --disable-overlap-schedule --sleep-on-idle \
      --context-length "$context" --max-running-requests "$slots" --max-total-tokens 8192 "$@"
    ;;
  *)
    echo "unknown engine: $engine" >&2
    exit 2
    ;;
esac
