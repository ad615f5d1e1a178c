# What a RUN mounts is there for that command, and stays out of the image.
FROM base-busybox AS assets
RUN mkdir /assets && echo logo > /assets/logo

FROM base-busybox
RUN mkdir /out /cache && echo beneath > /cache/beneath
RUN --mount=type=bind,target=/context ls /context/vendor > /out/listing && ! touch /context/new
RUN --mount=type=bind,source=vendor,target=/context,rw echo changed > /context/lib.txt && cp /context/lib.txt /out/written
RUN --mount=source=vendor,target=/context,type=bind cp /context/lib.txt /out/unchanged
RUN --mount=type=bind,from=assets,source=/assets,target=/assets cp /assets/logo /out/
RUN --mount=type=cache,id=objects,target=/cache echo compiled > /cache/object
RUN --mount=type=cache,id=objects,target=/cache --mount=type=tmpfs,target=/memory \
    ls /cache > /memory/cached && cp /memory/cached /out/
CMD cat /out/* /cache/*
