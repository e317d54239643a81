# This image has a C compiler, for the codec. With one that has none, the service uses NumPy instead.
ARG BUILD_IMAGE=python:3.11-bookworm
FROM $BUILD_IMAGE AS build
WORKDIR /src
COPY requirements.txt ./
RUN python -m venv /opt/milepost
RUN /opt/milepost/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY hatch_build.py pyproject.toml README.md LICENSE ./
COPY client client
COPY core core
COPY service service
COPY migrations migrations
RUN /opt/milepost/bin/pip install --no-cache-dir --constraint requirements.txt ".[server]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home milepost && install -d -m 700 -o milepost -g milepost /data
COPY --from=build /opt/milepost /opt/milepost
ENV PATH=/opt/milepost/bin:$PATH MILEPOST_DATA_DIR=/data
USER 10001
VOLUME /data
EXPOSE 8470
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470, timeout=8); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
CMD ["milepost", "serve", "--host", "0.0.0.0", "--port", "8470"]
