version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
