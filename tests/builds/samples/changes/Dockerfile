# Later steps delete, rename, replace and link what earlier ones and the base made.
FROM base-busybox
RUN mkdir -p /d/gone/deep /d/emptied /d/moved/inner /d/to-file /d/to-link /d/real /d/mode \
 && for name in gone/deep/a emptied/old moved/inner/b to-file/c to-link/d to-folder renamed linked owned edited timed; \
    do echo $name > /d/$name; done \
 && ln /d/linked /d/twin && ln -s real /d/via && ln -s /d/real /d/absolute && mkfifo /d/fifo
RUN cd /d && rm -r gone emptied to-file to-link to-folder /bin/vi \
 && mkdir emptied to-folder && echo new | tee emptied/new to-folder/new > to-file && ln -s real to-link \
 && mv moved elsewhere && mv renamed /var/renamed \
 && chmod 1700 mode && chown 5:6 owned && chmod 6755 owned && echo more >> edited && touch -d '2001-02-03 04:05:06' timed
RUN cd /d && mkdir gone && ln edited /var/edited-too && ln -s missing dangling && chown -h 7:8 dangling \
 && truncate -s 3M sparse && echo end >> sparse && touch empty "$(printf 'new\nline')" "$(printf 'latin\351')" \
 && echo scratch > /tmp/kept && mkdir -p /run/app /var/lib/app && echo 1 | tee /run/app/state > /var/lib/app/state
COPY note /d/via/
COPY note /d/absolute/second
COPY note /d/to-file
COPY note /d/elsewhere
RUN true
