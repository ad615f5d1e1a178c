# ADD unpacks tar archives, which it knows by their content, and COPY never does.
FROM base-busybox
RUN mkdir -p /opt/gzip/tool-1.0 && echo old > /opt/gzip/tool-1.0/README && echo kept > /opt/gzip/tool-1.0/local
ADD tool.tar /opt/plain
ADD tool.tar.gz /opt/gzip/
ADD tool.tar.xz /opt/xz/
ADD tool.tar.bz2 /opt/bzip2/
ADD no-extension /opt/sniffed/
ADD text.gz not-really.tar /opt/files/
ADD folder /opt/folder
COPY tool.tar.gz /opt/copied/
WORKDIR /opt
ADD --chown=daemon:staff not-really.tar relative.txt
ADD overlay.tar /
CMD ["/opt/xz/tool-1.0/bin/run"]
