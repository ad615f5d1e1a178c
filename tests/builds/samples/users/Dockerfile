# Who owns what: every form of USER and --chown, with --chmod.
FROM base-busybox
ARG UID=1234
RUN echo "app:x:$UID:2000::/home/app:/bin/sh" >> /etc/passwd && echo web:x:2000: >> /etc/group \
 && sed -i '/^staff:/s/$/,app/' /etc/group && mkdir /home/app && chown app:web /home/app \
 && mkdir -m 1777 /seen && mkdir -m 2775 /shared && chgrp staff /shared

COPY --chown=app:web conf /etc/app/
COPY --chown=app:staff --chmod=640 conf/app.ini /etc/secret.ini
COPY --chown=4321 conf/app.ini /numeric/user/only
COPY --chown=${UID}:50 --chmod=0750 conf /deep/new/conf
COPY --chmod=755 entrypoint /usr/local/bin/
COPY conf /home/app/

USER app
RUN { id -u; id -g; id -G; echo $HOME; umask; } > /seen/name && mkdir /shared/folder && touch /shared/file ~/mine
COPY conf/app.ini /seen/copied-for-root
USER app:daemon
RUN { id -u; id -g; } > /seen/name-and-group
USER 777:888
RUN { id -u; id -g; } > /seen/numbers
USER root
RUN { id -u; echo $HOME; } > /seen/root
USER $UID
ENTRYPOINT ["entrypoint"]
CMD ["id", "-un"]
