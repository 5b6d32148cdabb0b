{
  global: SluiceCudaPluginV3;
  local: *;
};
