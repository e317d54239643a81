# Milepost on PostgreSQL and SeaweedFS. Copy .env.example to .env and fill it in first.
name: milepost

services:
  milepost:
    build: .
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      MILEPOST_ADMIN_TOKEN: ${MILEPOST_ADMIN_TOKEN:?set it in .env}
      MILEPOST_DATABASE_URL: postgresql://milepost@postgres:5432/milepost
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      MILEPOST_WEBHOOK_HOSTS: ${MILEPOST_WEBHOOK_HOSTS:-}
      MILEPOST_STORAGE_URL: s3://milepost
      MILEPOST_S3_ENDPOINT: http://seaweedfs:8333
      # Clients send their bytes here, so it must be a name that they can reach.
      MILEPOST_S3_PUBLIC_ENDPOINT: http://${PUBLIC_HOST:-127.0.0.1}:8333
      AWS_ACCESS_KEY_ID: milepost
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env}
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:8470:8470
    volumes:
      - milepost:/data
    depends_on:
      postgres:
        condition: service_healthy
      seaweedfs:
        condition: service_healthy

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: milepost
      POSTGRES_DB: milepost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=milepost]
      interval: 3s
      retries: 30

  seaweedfs:
    image: chrislusf/seaweedfs:4.48
    restart: unless-stopped
    # The filer serves objects without credentials, so only the S3 port may leave loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.peers=none
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: milepost
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env}
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:8333:8333
    volumes:
      - seaweedfs:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 30

volumes:
  milepost:
  postgres:
  seaweedfs:
