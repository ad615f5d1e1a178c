FROM default
WORKDIR /app
COPY words.txt .
ENV WORDS=/app/sorted.txt
RUN sort words.txt >"$WORDS"
