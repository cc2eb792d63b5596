raise ImportError("the SDK is missing")
