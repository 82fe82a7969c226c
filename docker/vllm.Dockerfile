# Adds ebbtide to vLLM's image. The build context is the folder that `make dist` fills:
#   docker build -f docker/vllm.Dockerfile -t ebbtide-vllm dist
ARG BASE=vllm/vllm-openai:v0.36.0
FROM $BASE

ARG WHEELS=/opt/ebbtide
COPY ebbtide-*.whl $WHEELS/
# Resolving the wheel's need for torch could undo the image's own choices, such as its NCCL.
RUN uv pip install --python "$(command -v python3)" --no-cache --no-deps "$WHEELS"/ebbtide-*.whl \
    && uv pip install --python "$(command -v python3)" --no-cache \
        numpy packaging psutil "rich>=13" "typer>=0.16" \
    && python3 -c "import ebbtide._C"
