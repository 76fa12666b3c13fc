services:
  base:
    image: redis
