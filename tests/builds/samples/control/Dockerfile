# This and Dockerfile.buildah differ on purpose, once in each thing that is compared. All of it must be noticed.
FROM base-busybox
ADD marked.tar /
RUN echo 1 > content && touch mode owner extra first && ln first second && ln -s here link && mkdir type \
 && touch -d '2001-01-01 00:00:00' time
ENV SIDE=cinderbox
USER daemon
WORKDIR /var
ENTRYPOINT ["echo"]
CMD ["one"]
