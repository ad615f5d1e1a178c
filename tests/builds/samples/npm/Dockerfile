# A Node.js service that installs from its lock file as a user, beside a global tool.
FROM base-node
ARG MIRROR
ARG npm_config_registry=$MIRROR/npm/
ARG npm_config_cache=/tmp/npm
ENV NODE_ENV=production NPM_CONFIG_UPDATE_NOTIFIER=false

# useradd replaces /etc/group- with one of the same size and time, a change that buildah overlooks.
RUN useradd --create-home node && rm /etc/group- \
 && npm install --global --no-audit sample-greet@2 \
 && rm -rf /tmp/npm \
 && install -d -o node -g node /srv/app

WORKDIR /srv/app
USER node
COPY --chown=node:node package*.json ./
RUN npm ci --omit=dev --no-audit && rm -rf /tmp/npm
COPY --chown=node:node . .
EXPOSE 3000
CMD node server.js
