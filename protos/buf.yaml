version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  # Only a gateway of the same release calls the workers. The Makefile holds them to the WIRE rules.
  ignore:
    - draftwire/v1/common.proto
    - draftwire/v1/draft.proto
    - draftwire/v1/target.proto
  use:
    - FILE
  # released.binpb is from before the files had these options. Delete this at the next release.
  except:
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_MULTIPLE_FILES
    - FILE_SAME_JAVA_OUTER_CLASSNAME
    - FILE_SAME_JAVA_PACKAGE
