# One image for prefillers, decoders and the proxy. Build it from the repository's root:
#
#     docker build -f examples/deploy/Dockerfile -t kvconn:0.1.0 .
#
# docs/operations.md says how far this file has been tested.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}

# Use cuda12 with an image whose torch is built for CUDA 12.
ARG CUDA_EXTRA=cuda13
COPY pyproject.toml README.md /src/kvconn/
COPY kernels /src/kvconn/kernels
COPY kvconn /src/kvconn/kvconn
RUN pip install --no-cache-dir "/src/kvconn[${CUDA_EXTRA},proxy]"

# In this form no shell stands between the container's SIGTERM and kvconn.
ENTRYPOINT ["kvconn"]
CMD ["--help"]
