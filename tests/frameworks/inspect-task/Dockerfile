FROM default
COPY add-up /usr/local/bin/
