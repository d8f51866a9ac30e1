# From the repository's root:
#   docker build -f deploy/Dockerfile -t fewsight .
#   docker build -f deploy/Dockerfile -t fewsight:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS source
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/fewsight
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY . .

# `pip install .` would install the much larger GPU wheel of ONNX Runtime.
FROM source AS cpu
RUN /opt/fewsight/bin/pip install onnxruntime && deploy/install-keeping-runtime /opt/fewsight

# CUDA and cuDNN are installed as wheels. The host provides the driver.
FROM source AS cuda
RUN /opt/fewsight/bin/pip install ".[cuda]"

FROM ${DEVICE} AS installed

FROM python:3.11-slim-bookworm
RUN useradd --uid 5580 --groups video --home-dir /var/lib/fewsight fewsight \
    && install -d -o fewsight -g fewsight /var/lib/fewsight /var/lib/fewsight/gallery
COPY --from=installed /opt/fewsight /opt/fewsight
ENV PATH=/opt/fewsight/bin:$PATH XDG_CACHE_HOME=/var/lib/fewsight/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER fewsight
WORKDIR /var/lib/fewsight
VOLUME /var/lib/fewsight
EXPOSE 5580
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 5580); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["fewsight"]
CMD ["serve", "--gallery", "gallery", "--state", "state", "--http", "0.0.0.0:5580"]
