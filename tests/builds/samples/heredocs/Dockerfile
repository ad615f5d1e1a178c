# syntax=docker/dockerfile:1
# Scripts and files that are written in place.
FROM base-busybox
ARG PORT=8080
RUN <<EOF
set -e
mkdir -p /srv/www
echo "port $PORT" > /srv/www/index.html
EOF
RUN <<EOF
#!/bin/awk -f
BEGIN { print 6 * 7 > "/srv/answer" }
EOF
RUN cat <<ONE > /srv/one && cat <<'TWO' > /srv/two
expanded $PORT
ONE
literal $PORT
TWO
COPY <<EOF /etc/httpd.conf
listen ${PORT}
EOF
COPY --chmod=755 <<-"EOF" /usr/local/bin/start
	#!/bin/sh
	echo "$LANG" $(cat /etc/httpd.conf)
EOF
SHELL ["/bin/ash", "-ec"]
CMD start
