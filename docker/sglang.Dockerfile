# Adds ebbtide to SGLang's image. The build context is the folder that `make dist` fills:
#   docker build -f docker/sglang.Dockerfile -t ebbtide-sglang dist
ARG BASE=lmsysorg/sglang:v1.0.1
FROM $BASE

ARG WHEELS=/opt/ebbtide
COPY ebbtide-*.whl $WHEELS/
# Resolving the wheel's need for torch could undo the image's own choices, such as its NCCL.
RUN python3 -m pip install --no-cache-dir --no-deps "$WHEELS"/ebbtide-*.whl \
    && python3 -m pip install --no-cache-dir numpy packaging psutil "rich>=13" "typer>=0.16" \
    && python3 -c "import ebbtide._C"
